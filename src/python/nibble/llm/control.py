"""Keeps a message's text from becoming control tokens: only the chat template may write a special token.

The template is rendered a second time with the messages masked, so that the special tokens left in that text are its
own. If the tokenizer finds others in the true text, the template's are replaced by secret aliases, and a tokenizer that
knows only those encodes it.
"""

import contextlib
import re
import secrets
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import groupby
from typing import Any

from nibble import Error
from nibble.llm.tokenizer import AliasTokenizer, ModelTokenizer


def _any_of(words: Iterable[str], cut_short: str | None = None, started: bool = False) -> str:
    """A pattern for the longest of `words`, or for a start of one that `cut_short` follows.

    It is a trie, since trying thousands of reserved tokens in turn at each "<" would take minutes.
    """
    ordered = sorted(words)
    options = [
        re.escape(first) + _any_of((word[1:] for word in group), cut_short, True)
        for first, group in groupby(filter(None, ordered), key=lambda word: word[0])
    ]
    options += [""] if "" in ordered else [f"(?={cut_short})"] if cut_short and started else []
    return f"(?:{'|'.join(options or ['(?!)'])})"


def _each_text(value: Any, change: Callable[[str], str]) -> Any:  # noqa: ANN401
    if isinstance(value, str):
        return change(value)
    if hasattr(value, "items"):
        return {_each_text(key, change): _each_text(item, change) for key, item in value.items()}
    return [_each_text(item, change) for item in value] if isinstance(value, list | tuple) else value


class ChatEncoder:
    def __init__(self, tokenizer: ModelTokenizer) -> None:
        self._tokenizer = tokenizer
        spellings = tokenizer.special.values()
        self._added = re.compile(_any_of(tokenizer.added))
        self._special = re.compile(_any_of(spellings, cut_short=r"\s*\Z"))
        # Digits pass unchanged through a template's filters and a tokenizer's normalizer.
        mask, alias = (str(10**15 + secrets.randbelow(9 * 10**15)) for _ in range(2))
        self._masks = {ord(edge): f"{mask}{ord(edge):07}" for text in spellings for edge in (text[0], text[-1])}
        self._aliases = {token: f"q{alias}{token:07}q" for token in tokenizer.special}

    @cached_property
    def _alias_tokenizer(self) -> AliasTokenizer:
        return self._tokenizer.with_aliases(self._aliases)

    def encode(self, render: Callable[[Any], str], given: object) -> list[int]:
        """The tokens of `render(given)`. No text within `given` makes a special one."""
        text = render(given)
        masked = self._render_masked(render, given, text)
        tokens = self._tokenizer.encode(text, add_special_tokens=False)
        own = (self._tokenizer.added[found] for found in self._added.findall(masked))
        if self._controls(tokens) == self._controls(own) and self._unmask(masked) == text:
            return tokens
        aliased = self._added.sub(lambda found: self._aliases.get(self._tokenizer.added[found[0]], found[0]), masked)
        return self._alias_tokenizer.encode(self._unmask(aliased))

    def _render_masked(self, render: Callable[[Any], str], given: object, text: str) -> str:
        # Without the characters that open and close one, no joining or cutting of messages can spell a special token.
        with contextlib.suppress(Error):
            masked = render(_each_text(given, lambda part: part.translate(self._masks)))
            if self._unmask(masked) == text:
                return masked

        # The template looks at those characters, as to find "</think>", so only the tokens themselves are masked.
        def mask_tokens(part: str) -> str:
            return self._special.sub(lambda found: found[0].translate(self._masks), part)

        return render(_each_text(given, mask_tokens))

    def _unmask(self, text: str) -> str:
        for char, mask in self._masks.items():
            text = text.replace(mask, chr(char))
        return text

    def _controls(self, tokens: Iterable[int]) -> list[int]:
        return [token for token in tokens if token in self._tokenizer.special]
