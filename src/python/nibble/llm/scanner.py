"""Lets a parser read a text that arrives in pieces as if it were whole.

The parser is a generator. Each way to read is one too, which yields while it needs more text and returns its result.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
Sink = Callable[[str], object]

FIRST_MARK = 0xD800
"""A special token is one of the characters from here on, which no decoded text can hold."""


def is_mark(char: str) -> bool:
    return FIRST_MARK <= ord(char) < 0xE000


class Scanner:
    def __init__(self) -> None:
        self._text, self._at = "", 0
        self._taken: list[str] = []
        self.ended = False

    def feed(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def taken(self) -> str:
        """All that has been read since the last call."""
        text, self._taken = "".join(self._taken), []
        return text

    def _take(self, count: int) -> str:
        self._taken.append(text := self._text[self._at : self._at + count])
        self._at += count
        return text

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def spaces(self) -> Reading[str]:
        found = []
        while (yield from self.peek()).isspace():
            found.append(self._take(1))
        return "".join(found)

    def _may_start(self, words: Sequence[str], at: int) -> bool:
        """Whether the text from `at` on may yet grow into one of the words."""
        left = len(self._text) - at
        return not self.ended and any(len(word) > left and word.startswith(self._text[at:]) for word in words)

    def accept(self, *words: str) -> Reading[str]:
        """The word that comes next, or "" and nothing is read."""
        while self._may_start(words, self._at):
            yield
        return self._take(next((len(word) for word in words if self._text.startswith(word, self._at)), 0))

    def until(self, words: Sequence[str], sink: Sink) -> Reading[str]:
        """Gives the sink all that comes before the first of the words. Returns that word, or "" at the end."""
        pattern, longest = re.compile("|".join(map(re.escape, words)) or "(?!)"), max(map(len, words), default=0)
        while not (found := pattern.search(self._text, self._at)):
            size = len(self._text)
            sure = next((at for at in range(max(size - longest, self._at), size) if self._may_start(words, at)), size)
            sink(self._take(sure - self._at))
            if self.ended:
                return ""
            yield
        sink(self._take(found.start() - self._at))
        return self._take(len(found[0]))

    def text_until(self, *words: str) -> Reading[tuple[str, str]]:
        pieces: list[str] = []
        word = yield from self.until(words, pieces.append)
        return "".join(pieces), word

    def json_value(self, sink: Sink) -> Reading[None]:
        """Gives the sink one JSON value, unchecked. A special token or a tag ends one that is left open."""
        depth, quoted, escaped = 0, False, False
        while (char := (yield from self.peek())) and not is_mark(char):
            if not quoted and (char == "<" or (depth == 0 and (char in ",]}" or char.isspace()))):
                return
            sink(self._take(1))
            if quoted:
                quoted, escaped = escaped or char != '"', not escaped and char == "\\"
            else:
                quoted, depth = char == '"', depth + (char in "[{") - (char in "]}")
            if depth == 0 and not quoted and char in '"]}':
                return

    def json_text(self) -> Reading[str]:
        pieces: list[str] = []
        yield from self.json_value(pieces.append)
        return "".join(pieces)
