"""Measures how well a model predicts a text."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from nibble import CompiledModel, Error
from nibble.llm.text import Vocabulary

DEFAULT_WINDOW = 2048


@dataclass(frozen=True)
class Perplexity:
    tokens: int
    loss: float
    """The mean of the tokens' negative natural log probabilities."""

    @property
    def value(self) -> float:
        return math.exp(self.loss) if self.loss < 700 else math.inf


def cut_into_windows(vocabulary: Vocabulary, text: str, length: int) -> list[list[int]]:
    """A window's first token is not scored: the tokenizer's start token, or if it adds none the last one's last."""
    tokens = vocabulary.encode(text, add_special_tokens=False)
    bare, start = (vocabulary.encode("a", adds)[:1] for adds in (False, True))
    firsts = range(1 if start == bare else 0, len(tokens), length - 1)
    if not firsts:
        raise Error(f"the text has {len(tokens)} tokens, which leaves none to predict")
    return [[tokens[first - 1] if start == bare else start[0], *tokens[first : first + length - 1]] for first in firsts]


def measure(
    model: CompiledModel, windows: list[list[int]], step_rows: int, progress: Callable[[str, int, int], None]
) -> Perplexity:
    engine = model.create_engine(step_rows=step_rows, max_sequences=1, prefix_caching=False)
    total, done, sums = sum(map(len, windows)), 0, []
    progress("Scoring tokens", 0, total)
    for window in windows:
        engine.add(window, max_new_tokens=0, prompt_logprobs=0, prefill_chunk=step_rows)
        while not engine.idle():
            for event in engine.step():
                if event.error:
                    raise event.error
                sums.append(math.fsum(score.logprob for score in event.prompt_logprobs))
            if (computed := min(engine.statistics().computed_tokens, total)) > done:
                progress("Scoring tokens", done := computed, total)
    scored = total - len(windows)
    return Perplexity(scored, -math.fsum(sums) / scored)
