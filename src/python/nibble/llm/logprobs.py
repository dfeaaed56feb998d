"""Log probabilities as OpenAI's two routes spell them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from nibble import TokenLogprobs
from nibble.llm.scores import Score
from nibble.llm.text import TextStream, Vocabulary

# JSON has no minus infinity, and this is OpenAI's stand-in.
LOWEST = -9999.0


@dataclass(frozen=True)
class Echo:
    """A prompt, as it goes before its answer."""

    text: str
    tokens: Sequence[int]
    offsets: Sequence[int]

    @staticmethod
    def of(vocabulary: Vocabulary, tokens: Sequence[int], given: str | None = None) -> "Echo":
        """`given` is the text that the tokens were made from. It lacks those that the tokenizer has added."""
        stream = TextStream(vocabulary, [], show_special_tokens=True)
        pieces, offsets, offset = [], [], 0
        for token in tokens:
            offsets.append(offset if given is None else min(offset, len(given)))
            pieces.append(piece := stream.push(token, may_stop=False))
            if given is None or token not in vocabulary.tokenizer.special or given.startswith(piece, offset):
                offset += len(piece)
        return Echo("".join(pieces) if given is None else given, tokens, offsets)


class Speller:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokenizer = vocabulary.tokenizer
        self.spell = lru_cache(1 << 16)(self._spell)

    def _spell(self, token: int) -> tuple[str, list[int]]:
        """Its text and its bytes."""
        piece = self._tokenizer.piece(token)
        try:
            return piece.decode(), list(piece)
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece), list(piece)

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        text, spelled = self.spell(token)
        return {"token": text, "logprob": max(logprob, LOWEST), "bytes": spelled}

    def for_chat(self, scores: Sequence[Score]) -> dict[str, list[Any]]:
        shown = (score.logprobs for score in scores if score.shown)
        return {
            "content": [
                self._entry(own.token, own.logprob) | {"top_logprobs": [self._entry(*other) for other in own.top]}
                for own in shown
            ]
        }

    def _top(self, own: TokenLogprobs) -> dict[str, float]:
        """The chosen token is always there. Of two that read the same, the likelier is."""
        top: dict[str, float] = {}
        for token, logprob in *own.top, (own.token, own.logprob):
            top.setdefault(self.spell(token)[0], max(logprob, LOWEST))
        return top

    def _columns(self, scored: Sequence[TokenLogprobs], offsets: Sequence[int]) -> dict[str, list[Any]]:
        return {
            "tokens": [self.spell(own.token)[0] for own in scored],
            "token_logprobs": [max(own.logprob, LOWEST) for own in scored],
            "top_logprobs": [self._top(own) for own in scored],
            "text_offset": list(offsets),
        }

    def for_completion(self, scores: Sequence[Score], start: int) -> dict[str, list[Any]]:
        """An end token is among them: evaluation harnesses count on a last entry that is not the prompt's."""
        return self._columns([score.logprobs for score in scores], [start + score.offset for score in scores])

    def for_prompt(self, echo: Echo, scored: Sequence[TokenLogprobs]) -> dict[str, list[Any]]:
        first = self.spell(echo.tokens[0])[0], None, None, 0
        columns = self._columns(scored, echo.offsets[1 : 1 + len(scored)])
        return {name: [head, *column] for head, (name, column) in zip(first, columns.items(), strict=True)}
