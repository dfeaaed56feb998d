"""Writes the grammar of an answer, in llguidance's Lark: perhaps reasoning, and then text, JSON or calls of tools."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from nibble.llm.dialect import MISTRAL_ID_LENGTH, Dialect
from nibble.llm.schemas import Schema, check_limits, rule_for

# Forcing would have llguidance encode the bytes that must follow, in Python and however many they are.
HEAD = '%llguidance {"no_forcing": true}\n'
ANSWER = "the schema of response_format"


@dataclass(frozen=True)
class Grammar:
    lark: str
    schemas: Mapping[str, Schema]
    """By what each is, to tell which one is at fault."""


@dataclass(frozen=True)
class Wanted:
    tools: Mapping[str, Schema] = field(default_factory=dict)
    """The functions that may be called, with the schemas that their arguments are held to."""
    must_call: bool = False
    one_call: bool = False
    answer: Schema | None = None
    """For the content, which is otherwise free."""
    may_reason: bool = False
    begun: bool = False
    """As in Expected."""


def json_grammar(schema: Schema, what: str = ANSWER) -> Grammar:
    check_limits({what: schema})
    return Grammar(f"{HEAD}start: {rule_for(schema)}\n", {what: schema})


def chat_grammar(dialect: Dialect, wanted: Wanted) -> Grammar:
    schemas = {f"the schema of the tool {name}": schema for name, schema in wanted.tools.items()}
    schemas |= {} if wanted.answer is None else {ANSWER: wanted.answer}
    check_limits(schemas)
    return Grammar(_Writer(dialect, wanted).lark(), schemas)


def _text(text: str) -> str:
    return json.dumps(text)


class _Writer:
    def __init__(self, dialect: Dialect, wanted: Wanted) -> None:
        self._dialect, self._wanted = dialect, wanted
        self._rules = [r"TEXT: /(.|\n)*/"]

    def lark(self) -> str:
        start = self._harmony() if self._dialect.format == "gpt-oss" else f"{self._reasoning()} ({self._body()})"
        return HEAD + "\n".join([f"start: {start}", *self._rules, ""])

    def _rule(self, body: str, lazy: bool = False) -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{'[lazy]' if lazy else ''}: {body}")
        return name

    def _tag(self, tag: str) -> str:
        return f"<[{self._dialect.tokens[tag]}]>" if tag in self._dialect.tokens else _text(tag)

    def _up_to(self, tag: str) -> str:
        """Any text, and then the tag."""
        rule = f"TEXT {self._tag(tag)}"
        return rule if tag in self._dialect.tokens else self._rule(rule, lazy=True)

    def _more(self, repeated: str) -> str:
        return "" if self._wanted.one_call else f"({repeated})*"

    def _reasoning(self) -> str:
        dialect, wanted = self._dialect, self._wanted
        is_free = wanted.answer is None and not wanted.must_call
        if not wanted.may_reason or (is_free and dialect.end_think not in dialect.tokens):
            return ""
        rest = self._up_to(dialect.end_think) + ("" if is_free else r" /\n{1,2}/?")
        return rest if wanted.begun else f"({self._tag(dialect.think)} {rest})?"

    def _body(self) -> str:
        wanted = self._wanted
        if self._dialect.format == "llama3" and wanted.tools and wanted.answer is not None:
            return self._llama_call_or(wanted.answer)
        answer = None if wanted.answer is None else self._rule(rule_for(wanted.answer))
        if not wanted.tools:
            return answer or "TEXT"
        if self._dialect.format == "llama3":
            calls = f"{self._tag('<|python_tag|>')}? {self._json_call('parameters')}"
            free = r"/\s*([^{\s](.|\n)*)?/"
            return calls if wanted.must_call else f"{calls} | {free}"
        opener, rest = self._mistral_calls() if self._dialect.format == "mistral" else self._qwen_calls()
        if wanted.must_call or answer:
            return f"{self._tag(opener)} {rest}" + ("" if wanted.must_call else f" | {answer}")
        return f"TEXT | {self._up_to(opener)} {rest}"

    def _named_call(self, between: str, quote: str = "") -> str:
        """The name of any tool, and after `between` its arguments."""
        tools = self._wanted.tools.items()
        options = [f"{_text(quote + name + quote)} {between} {self._rule(rule_for(schema))}" for name, schema in tools]
        return self._rule(" | ".join(options))

    def _json_call(self, key: str = "arguments") -> str:
        call = self._named_call(_text(f', "{key}": '), quote='"')
        return self._rule(" ".join([_text('{"name": '), call, _text("}")]))

    def _llama_call_or(self, answer: Schema) -> str:
        """Both start with "{", and llguidance follows one schema at a time. An $id keeps each part's $ref its own."""
        options = [{"$id": "urn:nibble:answer", **answer}]
        for number, (name, schema) in enumerate(self._wanted.tools.items()):
            fields = {"name": {"const": name}, "parameters": {"$id": f"urn:nibble:{number}", **schema}}
            options.append(
                {"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False}
            )
        either = self._rule(rule_for({"anyOf": options}))
        return f"{self._tag('<|python_tag|>')} {self._json_call('parameters')} | {either}"

    def _qwen_calls(self) -> tuple[str, str]:
        call = self._rule(rf'"\n" {self._json_call()} "\n" {self._tag("</tool_call>")}')
        return "<tool_call>", call + " " + self._more(rf'"\n" {self._tag("<tool_call>")} {call}')

    def _mistral_calls(self) -> tuple[str, str]:
        if "[ARGS]" not in self._dialect.source:
            call = self._json_call()
            return "[TOOL_CALLS]", f'" "? "[" {call} ' + self._more(f'", " {call}') + ' "]"'
        number = f"{self._tag('[CALL_ID]')} /[A-Za-z0-9]{{{MISTRAL_ID_LENGTH}}}/"
        call = self._named_call(f"{number if '[CALL_ID]' in self._dialect.source else ''} {self._tag('[ARGS]')}")
        return "[TOOL_CALLS]", call + " " + self._more(f"{self._tag('[TOOL_CALLS]')} {call}")

    def _harmony(self) -> str:
        wanted, channel, message = self._wanted, self._tag("<|channel|>"), self._tag("<|message|>")
        content = "TEXT" if wanted.answer is None else self._rule(rule_for(wanted.answer))
        if wanted.begun and not wanted.must_call:
            return content
        following = f'{self._tag("<|start|>")} "assistant"'
        options = [] if wanted.must_call else [f'"final" {message} {content}']
        if wanted.tools:
            call = self._named_call(f'" " {self._tag("<|constrain|>")}? "json" {message}')
            options.append(f'"commentary to=functions." {call}')
        earlier = f'({channel} "analysis" {message} {self._up_to("<|end|>")} {following})?'
        start = f"{self._tag('<|end|>')} {following}" if wanted.begun else ""
        return f"{start} {earlier} {channel} ({' | '.join(options)})"
