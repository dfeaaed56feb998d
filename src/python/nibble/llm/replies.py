"""The replies of OpenAI's API, whole or in chunks."""

import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from nibble.llm.engine import Summary
from nibble.llm.logprobs import Echo, Speller
from nibble.llm.reader import Expected, Part, Reader
from nibble.llm.scores import ScoredText

Json = dict[str, Any]


def failure(message: str, code: str, status: int) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def usage(summary: Summary, *others: Summary, n: int = 1) -> Json:
    """Each prompt has `n` of the summaries, and counts once."""
    summaries = [summary, *others]
    prompts, answers = sum(each.prompt_tokens for each in summaries[::n]), sum(len(each.times) for each in summaries)
    return {
        "prompt_tokens": prompts,
        "completion_tokens": answers,
        "total_tokens": prompts + answers,
        "prompt_tokens_details": {"cached_tokens": sum(each.reused_tokens for each in summaries[::n])},
    }


class Choice:
    """Gathers one answer until it is sent. With `expected` it takes the text apart, and with a `speller` scores it."""

    def __init__(
        self, chat: bool, expected: Expected | None = None, speller: Speller | None = None, echo: Echo | None = None
    ) -> None:
        self._chat, self._expected, self._speller, self._echo = chat, expected, speller, echo
        self._reader = Reader(expected) if expected else None
        self.plain = not (expected or speller or echo)
        """All that it sends is `take_text`."""
        self.summary: Summary | None = None
        self.enough: Callable[[], object] = lambda: None
        """Called if the rest of the answer is of no use."""
        self._pieces = [echo.text] if echo else []
        self._parts: list[Part] = []
        self._logprobs: dict[str, list[Any]] = {}
        self._begun, self._calls = False, 0

    @property
    def finish_reason(self) -> str | None:
        if self.summary is None:
            return None
        if self._reader and self._reader.calls and self.summary.reason != "length":
            return "tool_calls"
        return "length" if self.summary.reason == "length" else "stop"

    def push(self, event: str | Summary) -> None:
        if isinstance(event, Summary):
            self.summary = event
            self._parts += self._reader.push("", last=True) if self._reader else []
            return
        if self._speller and isinstance(event, ScoredText):
            self._score(self._speller, event)
        if self._reader is None:
            self._pieces.append(event)
        elif not self._reader.done:
            self._parts += self._reader.push(event)
            if self._reader.done:
                self.enough()

    def _score(self, speller: Speller, piece: ScoredText) -> None:
        tables = [speller.for_prompt(self._echo, piece.prompt)] if self._echo and not self._begun else []
        start, self._begun = len(self._echo.text) if self._echo else 0, True
        tables.append(speller.for_chat(piece.scores) if self._chat else speller.for_completion(piece.scores, start))
        for table in tables:
            for name, column in table.items():
                self._logprobs.setdefault(name, []).extend(column)

    def take_text(self) -> str:
        text, self._pieces = "".join(self._pieces), []
        return text

    def _take_delta(self) -> Json:
        delta: Json = {"content": text} if (text := self.take_text()) else {}
        parts, self._parts = self._parts, []
        for kind in "reasoning_content", "content":
            if text := "".join(part.text for part in parts if part.kind == kind):
                delta[kind] = text
        calls: list[tuple[Json, Json, list[str]]] = []
        for kind, text in parts:
            if kind == "name" and self._expected:
                head = {"index": self._calls, "id": self._expected.dialect.new_call_id(), "type": "function"}
                calls.append((head, {"name": text}, []))
                self._calls += 1
            elif kind == "arguments":
                calls = calls or [({"index": self._calls - 1}, {}, [])]
                calls[-1][2].append(text)
        if calls:
            delta["tool_calls"] = [
                head | {"function": name | {"arguments": "".join(rest)}} for head, name, rest in calls
            ]
        return delta

    def take(self, whole: bool) -> Json:
        """What has come since the last call, as fields of a choice. It is empty if that is nothing."""
        delta, logprobs, self._logprobs = self._take_delta(), self._logprobs, {}
        if not (whole or delta or any(logprobs.values())):
            return {}
        if not self._chat:
            return {"text": delta.get("content", ""), "logprobs": logprobs or None}
        fields = {"logprobs": logprobs | {"refusal": None} if logprobs else None}
        if not whole:
            return {"delta": delta, **fields}
        for call in delta.get("tool_calls", []):
            del call["index"]
        return {"message": {"role": "assistant", "content": None if self._calls else ""} | delta, **fields}


class Reply:
    """Spells the answers to one request: `n` choices for each of its prompts."""

    def __init__(self, model: str, chat: bool, choices: Sequence[Choice] = (), n: int = 1) -> None:
        self._chat, self.n = chat, n
        self.choices = choices or [Choice(chat)]
        self.id = f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._head = {"id": self.id, "created": int(time.time()), "model": model}
        self.failed = False

    def _body(self, kind: str, choices: list[Json]) -> Json:
        return {**self._head, "object": kind if self._chat else "text_completion", "choices": choices}

    @staticmethod
    def _choice(index: int, fields: Json, reason: str | None) -> Json:
        return {"index": index, "logprobs": None, **fields, "finish_reason": reason}

    def _usage(self) -> Json:
        return usage(*(choice.summary for choice in self.choices if choice.summary), n=self.n)

    def complete(self) -> Json:
        """Once every choice has its summary."""
        choices = [self._choice(index, each.take(True), each.finish_reason) for index, each in enumerate(self.choices)]
        return self._body("chat.completion", choices) | {"usage": self._usage()}

    def whole(self, text: str, summary: Summary) -> Json:
        """For an only choice that has not been told of them."""
        self.choices[0].push(text)
        self.choices[0].push(summary)
        return self.complete()

    def chunk_of(self, index: int, fields: Json, reason: str | None = None) -> Json:
        fields = fields or ({"delta": {}} if self._chat else {"text": ""})
        return self._body("chat.completion.chunk", [self._choice(index, fields, reason)])

    def chunk(self, text: str, summary: Summary | None = None, first: bool = False, index: int = 0) -> Json:
        delta = {"role": "assistant", "content": text} if first else {"content": text} if text else {}
        reason = None if summary is None else "length" if summary.reason == "length" else "stop"
        return self.chunk_of(index, {"delta": delta} if self._chat else {"text": text}, reason)

    def usage_chunk(self, summary: Summary | None = None) -> Json:
        """Of all the choices, unless a summary is given."""
        return self._body("chat.completion.chunk", []) | {"usage": usage(summary) if summary else self._usage()}
