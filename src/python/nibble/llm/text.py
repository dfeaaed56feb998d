"""Turns text into a model's tokens, and its tokens into text as they arrive."""

import codecs
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from nibble import Error
from nibble.llm.control import ChatEncoder
from nibble.llm.settings import end_token_ids, generation_config
from nibble.llm.stops import Stops
from nibble.llm.template import ChatTemplate, Message, find_template
from nibble.llm.tokenizer import ModelTokenizer, special_token_names

LONGEST_CHARACTER = 4
INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
"""What `Vocabulary.decode` gives for a part of a character."""


def load_tokenizer(path: Path) -> Any:  # noqa: ANN401
    """The library's tokenizer, ready to encode."""
    return ModelTokenizer(path).library


class Vocabulary:
    """A model's tokenizer and chat template, and what ends its answers."""

    def __init__(self, folder: Path, special_tokens_in_messages: bool = False) -> None:
        """With `special_tokens_in_messages`, a message that spells a special token makes it, as in transformers."""
        self._folder, self._trusts_messages = folder, special_tokens_in_messages
        self.named_tokens, special = special_token_names(folder)
        self.tokenizer = ModelTokenizer(folder / "tokenizer.json", special)
        named_end = self.tokenizer.library.token_to_id(self.named_tokens.get("eos_token", ""))
        self.end_tokens = sorted(end_token_ids(folder) | ({named_end} - {None}))
        config = generation_config(folder)
        self.stop_strings, self.max_length = config.stop_strings, config.max_length

    @cached_property
    def template(self) -> ChatTemplate | None:
        source = find_template(self._folder)
        return None if source is None else ChatTemplate(source, self.named_tokens)

    @cached_property
    def tool_template(self) -> ChatTemplate | None:
        """The one for a conversation with tools."""
        source = find_template(self._folder, "tool_use")
        return self.template if source is None else ChatTemplate(source, self.named_tokens)

    @cached_property
    def _chat_encoder(self) -> ChatEncoder:
        return ChatEncoder(self.tokenizer)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens)

    def encode_chat(self, messages: Sequence[Message], variables: Mapping[str, object] | None = None) -> list[int]:
        """`variables` are as for ChatTemplate.render."""
        if (template := self.tool_template if variables and variables.get("tools") else self.template) is None:
            raise Error("the model has no chat template, so it can only continue a text")
        if self._trusts_messages:
            return self.encode(template.render(messages, variables), add_special_tokens=False)
        try:
            return self._chat_encoder.encode(lambda given: template.render(*given), [list(messages), variables])
        except RecursionError as error:
            raise Error("the messages or the template's variables are nested too deeply") from error

    def decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.library.decode(tokens, skip_special_tokens=True))


class TextStream:
    """Gives out whole characters only, and nothing that may turn out to start one of the `stops`."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        before: Sequence[int],
        stops: Sequence[str] = (),
        *,
        keep_stop: bool = False,
        show_special_tokens: bool = False,
        marks: Mapping[int, str] | None = None,
    ) -> None:
        """`marks` has what some special tokens are given out as, for a reader that looks for them."""
        self._marks = marks or {}
        self.position = 0
        """Where the next token's text starts, counting what is held back."""
        self._tokenizer, self._hides = vocabulary.tokenizer, not show_special_tokens
        self._stops = Stops(stops, self._tokenizer.special.values(), keep_stop)
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._previous: int | None = None
        ordinary = (token for token in reversed(before) if token not in self._tokenizer.special)
        for token in reversed(list(islice(ordinary, LONGEST_CHARACTER))):
            self._read(token)

    @property
    def stopped(self) -> bool:
        return self._stops.found

    def _read(self, token: int) -> str:
        spelled = self._tokenizer.spell(token, self._previous)
        if spelled or self._previous is None:
            self._previous = token
        return self._utf8.decode(spelled)

    def push(self, token: int, may_stop: bool = True) -> str:
        """Once a token may stop the text, all later ones must."""
        spelling = self._tokenizer.special.get(token)
        if spelling is None or not (self._hides or token in self._marks):
            text = self._read(token) if spelling is None else spelling
            self.position += len(text)
            return self._stops.push(text) if may_stop else text
        text = self._stops.push(spelling, hidden=True) if may_stop else ""
        if token not in self._marks or self.stopped:
            return text
        self.position += len(self._marks[token])
        return text + self._stops.finish() + self._marks[token]

    def finish(self) -> str:
        """What is still held back, without a character that was cut off."""
        return self._stops.finish()
