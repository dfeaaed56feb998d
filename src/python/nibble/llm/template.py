"""A model's chat template, with all that transformers gives it. It is its author's code, so it runs in a sandbox."""

import json
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError, meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from nibble import Error
from nibble.llm.folder import read_settings, read_text

Message = Mapping[str, Any]
PICTURE = str(secrets.randbits(128))
"""Stands for a picture in a message's text, which a template then gets as parts. No client can know it."""


def find_template(folder: Path, name: str = "default") -> str | None:
    """A model may have several, such as one named tool_use."""
    own_file = folder / ("chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja")
    if own_file.exists():
        return read_text(own_file)
    for path in folder / "chat_template.json", folder / "tokenizer_config.json":
        if (template := read_settings(path).get("chat_template")) is None:
            continue
        if isinstance(template, list):
            template = {str(entry.get("name")): entry.get("template") for entry in template if isinstance(entry, dict)}
        if name != "default" and not (isinstance(template, dict) and name in template):
            return None
        if isinstance(template, dict):
            template = template.get(name)
        if not isinstance(template, str):
            raise Error(f"cannot read {path}: chat_template is no text, nor a list with a template named {name}")
        return template
    return None


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    x: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(x, sort_keys=sort_keys, separators=separators, indent=indent, ensure_ascii=ensure_ascii)


def _in_parts(message: Message) -> Message:
    first, *others = message["content"].split(PICTURE)
    parts = [{"type": "text", "text": first}] if first or not others else []
    for text in others:
        parts += [{"type": "image"}, {"type": "text", "text": text}] if text else [{"type": "image"}]
    return {**message, "content": parts}


class _GenerationTag(Extension):
    """It only marks the answers for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        if not source.strip():
            raise Error("the model's chat template is empty")
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=lambda format: datetime.now().strftime(format))
        self.source = source
        self._defaults = {**special_tokens, "tools": None, "documents": None}
        try:
            self._template = environment.from_string(source)
            self.variables = meta.find_undeclared_variables(environment.parse(source))
        except (TemplateError, SyntaxError, RecursionError) as error:
            raise Error(f"the model's chat template is not valid: {error}") from error

    def render(self, messages: Sequence[Message], variables: Mapping[str, object] | None = None) -> str:
        """The conversation so far, up to where the assistant's answer starts.

        `variables` are the keywords of transformers' apply_chat_template: add_generation_prompt,
        continue_final_message, and the template's own, such as enable_thinking.
        """
        given = dict(variables or {})
        if reserved := given.keys() & {"messages", "chat_template"}:
            raise Error(f"the template's variables cannot set {min(reserved)}")
        continues = given.pop("continue_final_message", False)
        if given.setdefault("add_generation_prompt", not continues) and continues:
            raise Error("continue_final_message and add_generation_prompt exclude each other")
        return self._up_to_last_word(messages, given) if continues else self._render(messages, given)

    @cached_property
    def _needs_parts(self) -> bool:
        """Some multimodal models' templates drop a content that is plain text, or fail on it."""

        def shows(message: Message) -> bool:
            try:
                return "a probe" in self._run([message], {"add_generation_prompt": True})
            except Error:
                return False

        probe = {"role": "user", "content": "a probe"}
        return not shows(probe) and shows(_in_parts(probe))

    def _render(self, messages: Sequence[Message], variables: Mapping[str, object]) -> str:
        def as_needed(message: Message) -> Message:
            text = message.get("content")
            return _in_parts(message) if isinstance(text, str) and (self._needs_parts or PICTURE in text) else message

        return self._run(list(map(as_needed, messages)), variables)

    def _run(self, messages: Sequence[Message], variables: Mapping[str, object]) -> str:
        try:
            return str(self._template.render({**self._defaults, **variables, "messages": messages}))
        except Exception as error:  # A template can raise anything.
            raise Error(f"the model's chat template refuses the conversation: {error}") from error

    def _up_to_last_word(self, messages: Sequence[Message], variables: Mapping[str, object]) -> str:
        *earlier, last = messages
        mark = str(secrets.randbits(128))
        text = self._render([*earlier, {**last, "content": f"{last['content']}{mark} "}], variables)
        start, found, rest = text.rpartition(mark)
        if not found:
            raise Error("continue_final_message cannot work: the model's chat template leaves that message out")
        # A template that trims messages took the space after the mark, and would have taken those before it.
        return start if rest.startswith(" ") else start.rstrip()
