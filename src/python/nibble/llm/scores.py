"""Keeps tokens' log probabilities with the text that they belong to."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from nibble import EngineEvent, TokenLogprobs


class Score(NamedTuple):
    logprobs: TokenLogprobs
    offset: int
    """Where its token starts in the answer's text."""
    shown: bool = True
    """False for an end token, and for the tokens within a stop string."""


class ScoredText(str):
    """A piece of an answer, with the tokens that start in it. The first piece also has the prompt's, if wanted."""

    scores: Sequence[Score] = ()
    prompt: Sequence[TokenLogprobs] = ()


class ScoreKeeper:
    """Holds a token's score back for as long as its text is."""

    def __init__(self) -> None:
        self._held: deque[Score] = deque()
        self._prompt: list[TokenLogprobs] = []
        self._given = 0

    def note(self, event: EngineEvent, offset: int) -> None:
        self._prompt += event.prompt_logprobs
        if (logprobs := event.logprobs) is not None:
            self._held.append(Score(logprobs, offset))

    def attach(self, text: str) -> ScoredText:
        self._given += len(text)
        piece, scores = ScoredText(text), []
        while self._held and self._held[0].offset < self._given:
            scores.append(self._held.popleft())
        piece.scores, piece.prompt, self._prompt = scores, self._prompt, []
        return piece

    def attach_all(self, last_text: str, stopped: bool) -> ScoredText:
        piece = self.attach(last_text)
        piece.scores = [*piece.scores, *(Score(score.logprobs, self._given, not stopped) for score in self._held)]
        return piece
