"""Takes an answer apart, as it arrives, into reasoning, content and calls of tools. dialect.py shows the formats.

The result does not depend on where the text is cut. What starts like a call but never names a function is content.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from nibble.llm.dialect import Dialect
from nibble.llm.scanner import Reading, Scanner

Kind = Literal["content", "reasoning_content", "name", "arguments"]


class Part(NamedTuple):
    """A name starts a call, and the arguments that follow are its own."""

    kind: Kind
    text: str


@dataclass(frozen=True)
class Expected:
    """What one request's answers may hold."""

    dialect: Dialect
    tools: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The functions that may be called, with their parameters' schemas."""
    splits_reasoning: bool = False
    """Otherwise it stays in the content, with its tags."""
    begun: bool = False
    """The prompt has opened the reasoning, or for gpt-oss the final message."""
    one_call: bool = False
    bare_calls: bool = False
    """A JSON object at the start is a call if it names a tool."""
    json_content: bool = False
    """Tags within the content are then its strings' own."""
    show_special_tokens: bool = False


def _loaded(text: str) -> object:
    try:
        return json.loads(text, parse_constant=str)
    except (ValueError, RecursionError):
        return text


def _as_object(arguments: str) -> str:
    """Some models write it as a string, or write null for none."""
    value = _loaded(arguments)
    return value if isinstance(value, str) else "{}" if value is None else arguments


def _typed(text: str, schema: object) -> object:
    """A parameter of Qwen's XML, in which strings have no quotes."""
    others = schema.get("anyOf") if isinstance(schema, dict) else None
    options = [schema, *(others if isinstance(others, list) else [])]
    kinds = [option.get("type") for option in options if isinstance(option, dict)]
    names = [name for kind in kinds for name in (kind if isinstance(kind, list) else [kind])]
    value = {"True": True, "False": False, "None": None}.get(text, _loaded(text))
    return text if "string" in names and not (value is None and "null" in names) else value


class Reader:
    def __init__(self, expected: Expected) -> None:
        self._expected, self._dialect, self._mark = expected, expected.dialect, expected.dialect.mark
        self._unmarking = expected.dialect.unmarking(expected.show_special_tokens)
        self._scanner = Scanner()
        self._parts: list[tuple[Kind, list[str]]] = []
        self._spaces: list[str] = []
        self._trims = False
        self.calls = 0
        self._reading = self._harmony() if self._dialect.format == "gpt-oss" else self._answer()
        self.done = False
        """It has all that it wants, and ignores the rest."""

    def push(self, text: str, last: bool = False) -> list[Part]:
        if not self.done:
            self._scanner.feed(text)
            self._scanner.ended = last
            self.done = next(self._reading, "done") == "done"
        parts, self._parts = self._parts, []
        return [Part(kind, "".join(pieces)) for kind, pieces in parts]

    def _add(self, kind: Kind, text: str) -> None:
        if not (text := text.translate(self._unmarking)):
            return
        if kind == "name" or not self._parts or self._parts[-1][0] != kind:
            self._parts.append((kind, []))
        self._parts[-1][1].append(text)

    def _say(self, kind: Kind, text: str) -> None:
        """Holds spaces back, since those around reasoning and before a call belong to the format."""
        text = text.translate(self._unmarking)
        text = text.lstrip() if self._trims else text
        if words := text.rstrip():
            self._add(kind, "".join(self._spaces) + words)
            self._spaces, self._trims = [], False
        self._spaces.append(text[len(words) :])

    def _content(self, text: str) -> None:
        self._say("content", text)

    def _reasoning(self, text: str) -> None:
        self._say("reasoning_content", text)

    def _arguments(self, text: str) -> None:
        self._add("arguments", text)

    def _trim(self) -> None:
        self._spaces, self._trims = [], True

    def _announce(self, name: str) -> None:
        self._spaces = []
        self.calls += 1
        self._add("name", name)

    def _end_content(self) -> None:
        if not self.calls:
            self._add("content", "".join(self._spaces))

    @property
    def _wants_more(self) -> bool:
        return not (self._expected.one_call and self.calls)

    def _answer(self) -> Reading[None]:
        scanner, expected = self._scanner, self._expected
        self._content((yield from scanner.spaces()))
        yield from self._thought()
        self._content((yield from scanner.spaces()))
        if expected.tools and expected.bare_calls:
            yield from self._bare_calls()
        formats = ["qwen", "mistral"] if self._dialect.format == "other" else [self._dialect.format]
        bodies = {"qwen": ("<tool_call>", self._qwen_call), "mistral": ("[TOOL_CALLS]", self._mistral_calls)}
        readers = {self._mark(tag): read for name, (tag, read) in bodies.items() if expected.tools and name in formats}
        while self._wants_more:
            if expected.json_content and not self.calls:
                if not (opener := (yield from scanner.accept(*readers))):
                    yield from scanner.until([], self._content)
            else:
                opener = yield from scanner.until(list(readers), self._content)
            if not opener:
                break
            before, _ = self.calls, scanner.taken()
            yield from readers[opener]()
            if self.calls == before:
                self._content(opener + scanner.taken())
        self._end_content()

    def _thought(self) -> Reading[None]:
        scanner, end = self._scanner, self._mark(self._dialect.end_think)
        tag = yield from scanner.accept(self._mark(self._dialect.think))
        if not tag and not self._expected.begun:
            return
        if self._expected.splits_reasoning:
            self._trim()
            yield from scanner.until([end], self._reasoning)
            self._trim()
        else:
            self._content(tag)
            self._content((yield from scanner.until([end], self._content)))

    def _bare_calls(self) -> Reading[None]:
        scanner = self._scanner
        while self._wants_more:
            before, _ = self.calls, scanner.taken()
            yield from scanner.accept(self._mark("<|python_tag|>"))
            yield from scanner.spaces()
            yield from self._json_call(bare=True)
            if self.calls == before:
                return self._content(scanner.taken())
            yield from scanner.spaces()
            yield from scanner.accept(";", ",")

    def _qwen_call(self) -> Reading[None]:
        scanner = self._scanner
        yield from scanner.spaces()
        yield from self._xml_call() if (yield from scanner.accept("<function=")) else self._json_call()
        yield from scanner.spaces()
        yield from scanner.accept(self._mark("</tool_call>"))

    def _xml_call(self) -> Reading[None]:
        scanner = self._scanner
        name, end = yield from scanner.text_until(">", "\n")
        if end != ">" or not name.strip():
            return
        self._announce(name := name.strip())
        schemas, opening = self._expected.tools.get(name, {}).get("properties"), "{"
        yield from scanner.spaces()
        while (yield from scanner.accept("<parameter=")):
            key, _ = yield from scanner.text_until(">")
            text, _ = yield from scanner.text_until("</parameter>")
            schema = schemas.get(key) if isinstance(schemas, dict) else None
            pair = {key: _typed(text.removeprefix("\n").removesuffix("\n"), schema)}
            self._arguments(opening + json.dumps(pair, ensure_ascii=False)[1:-1])
            opening = ", "
            yield from scanner.spaces()
        if (yield from scanner.accept("</function>")) or (yield from scanner.peek()):
            self._arguments("{}" if opening == "{" else "}")

    def _mistral_calls(self) -> Reading[None]:
        scanner = self._scanner
        yield from scanner.spaces()
        if (yield from scanner.accept("[")) or (yield from scanner.peek()) == "{":
            while self._wants_more:
                yield from scanner.spaces()
                yield from self._json_call()
                yield from scanner.spaces()
                if (yield from scanner.accept(",", "]")) != ",":
                    break
            return
        before_arguments = self._mark("[ARGS]")
        name, end = yield from scanner.text_until(self._mark("[CALL_ID]"), before_arguments, "\n")
        if end in ("", "\n") or not name.strip():
            return
        self._announce(name.strip())
        if end != before_arguments:
            yield from scanner.text_until(before_arguments)
        yield from scanner.spaces()
        yield from scanner.json_value(self._arguments)

    def _next_key(self) -> Reading[object]:
        """After an object's "{" or one of its values: the next key, up to its value. None if there is none."""
        scanner = self._scanner
        yield from scanner.spaces()
        yield from scanner.accept(",")
        yield from scanner.spaces()
        if (yield from scanner.peek()) != '"':
            return None
        key = _loaded((yield from scanner.json_text()))
        yield from scanner.spaces()
        has_value = yield from scanner.accept(":")
        yield from scanner.spaces()
        return key if has_value else None

    def _json_call(self, bare: bool = False) -> Reading[None]:
        """A `bare` object is a call only if it names a tool, and has nothing but a call's keys."""
        scanner, before = self._scanner, self.calls
        if not (yield from scanner.accept("{")):
            return
        name, arguments = "", None
        while (key := (yield from self._next_key())) is not None:
            are_arguments = key in ("arguments", "parameters") and arguments is None
            if are_arguments and name and (yield from scanner.peek()) == "{":
                self._announce(name)
                arguments = ""
                yield from scanner.json_value(self._arguments)
                continue
            if bare and self.calls == before and not are_arguments and key not in ("name", "type", "id"):
                return
            value = yield from scanner.json_text()
            if are_arguments:
                arguments = _as_object(value)
            elif key == "name" and not name:
                if not re.fullmatch(r'"[^"\\]+"', value) or (bare and value[1:-1] not in self._expected.tools):
                    return
                name = value[1:-1]
        closed = yield from scanner.accept("}")
        if name and self.calls == before and (closed or not bare):
            self._announce(name)
            self._arguments(arguments or ("{}" if closed else ""))

    def _harmony(self) -> Reading[None]:
        """gpt-oss writes messages, each with a header that says whom it is for."""
        scanner, channel = self._scanner, self._mark("<|channel|>")
        ends = [self._mark("<|end|>"), self._mark("<|start|>")]
        if self._expected.begun:
            yield from scanner.until(ends, self._content)
        said = False
        while self._wants_more:
            header, has_body = yield from scanner.text_until(self._mark("<|message|>"))
            if not has_body:
                is_header = channel in header or ends[1] in header or header.startswith(" to=")
                self._content("" if is_header else header)
                break
            name = re.search(r"\bto=(?:functions\.)?([\w.:/-]+)", header, re.ASCII)
            if name and self._expected.tools:
                self._announce(name[1])
                yield from scanner.until(ends, self._arguments)
            elif name or f"{channel}analysis" in header:
                self._trim()
                yield from scanner.until(ends, self._reasoning)
                self._spaces, self._trims = [], False
            else:
                self._content("\n" if said else "")
                yield from scanner.until(ends, self._content)
                said = True
        self._end_content()
