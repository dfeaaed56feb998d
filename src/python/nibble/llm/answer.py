"""One answer between a token loop and its reader: the loop's options, and the text of its tokens. It runs no model."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from nibble.llm.settings import Sampling
from nibble.llm.text import TextStream, Vocabulary


@dataclass(frozen=True)
class TextOptions:
    ignore_eos: bool = False
    """The model's end tokens do not end the answer."""
    stop_tokens: Sequence[int] = ()
    """These do, in any case."""
    keep_stop: bool = False
    """The text includes the stop string or token that ended it."""
    show_special_tokens: bool = False
    marks: Mapping[int, str] | None = None
    """As for TextStream."""


class Answer:
    def __init__(
        self, vocabulary: Vocabulary, prompt: Sequence[int], stops: Sequence[str], options: TextOptions
    ) -> None:
        self._prompt_tokens, self._max_length = len(prompt), vocabulary.max_length
        self._ends = {*options.stop_tokens, *([] if options.ignore_eos else vocabulary.end_tokens)}
        self._keeps_end, self._at_end = options.keep_stop, False
        self._stream = TextStream(
            vocabulary,
            prompt,
            [*stops, *vocabulary.stop_strings],
            keep_stop=options.keep_stop,
            show_special_tokens=options.show_special_tokens,
            marks=options.marks,
        )
        self._tokens_before_stops = 0

    def generation_options(self, sampling: Sampling, context: int) -> dict[str, Any]:
        """The keywords of Engine.add."""
        self._tokens_before_stops = getattr(sampling, "min_new_tokens", 0)
        room, wanted = context - self._prompt_tokens, sampling.max_new_tokens
        if wanted is None and self._max_length and self._max_length > self._prompt_tokens:
            wanted = self._max_length - self._prompt_tokens
        return asdict(sampling) | {
            "max_new_tokens": room if wanted is None else min(room, wanted),
            "seed": secrets.randbits(64) if sampling.seed is None else sampling.seed % 2**64,
            "stop_tokens": sorted(self._ends),
        }

    @property
    def stopped(self) -> bool:
        """An end token or a stop string has come. Only a stop string needs the loop to be told."""
        return self._at_end or self._stream.stopped

    @property
    def position(self) -> int:
        """Where in the answer's text the next token starts."""
        return self._stream.position

    def push(self, token: int) -> str:
        """The text that is now certain. Tokens that come after the stop add none."""
        if self.stopped:
            return ""
        self._at_end = token in self._ends
        self._tokens_before_stops -= 1
        return "" if self._at_end and not self._keeps_end else self._stream.push(token, self._tokens_before_stops < 0)

    def finish(self) -> str:
        return self._stream.finish()
