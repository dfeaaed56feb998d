"""Puts a conversation with tools into the shape that a model's chat template takes."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

from nibble.llm.dialect import MISTRAL_ID_LENGTH, Dialect

Json = dict[str, Any]

INSTRUCTIONS = """You can call these functions:
{tools}

To call one, write its name and its arguments as JSON:
<tool_call>
{{"name": NAME, "arguments": ARGUMENTS}}
</tool_call>
Its result comes back in <tool_response> tags.

"""


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _spelled_call(call: Json) -> str:
    function = call["function"] if isinstance(call.get("function"), dict) else call
    body = _json({"name": function.get("name"), "arguments": function.get("arguments", {})})
    return f"<tool_call>\n{body}\n</tool_call>"


def _spelled_out(messages: list[Json], tools: list[Json]) -> list[Json]:
    """For a template that knows no tools, and perhaps no system message: all is text of the user or the assistant."""
    result: list[Json] = []
    for before, message in zip([{}, *messages], messages, strict=False):
        if message["role"] != "tool":
            texts = [message["content"], *map(_spelled_call, message.get("tool_calls", []))]
            rest = {name: value for name, value in message.items() if name != "tool_calls"}
            result.append(rest | {"content": [text for text in texts if text]})
            continue
        if before.get("role") != "tool":
            result.append({"role": "user", "content": []})
        result[-1]["content"].append(f"<tool_response>\n{message['content']}\n</tool_response>")
    result = [message | {"content": "\n".join(message["content"])} for message in result]
    instructions = INSTRUCTIONS.format(tools="\n".join(_json(tool["function"]) for tool in tools))
    return [result[0] | {"content": instructions + result[0]["content"]}, *result[1:]]


def _mistral_id(given: object) -> str:
    fits = isinstance(given, str) and len(given) == MISTRAL_ID_LENGTH and given.isalnum()
    return str(given) if fits else hashlib.sha256(ascii(given).encode()).hexdigest()[:MISTRAL_ID_LENGTH]


def _with_mistral_ids(message: Json) -> Json:
    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": _mistral_id(call.get("id"))} for call in message["tool_calls"]]}
    return (
        message | {"tool_call_id": _mistral_id(message.get("tool_call_id"))} if message["role"] == "tool" else message
    )


def _one_call_each(messages: list[Json]) -> Iterator[Json]:
    """Llama's template refuses several calls in a message, and gpt-oss's drops all but the first."""
    waiting: dict[str, Json] = {}
    for message in messages:
        if message["role"] == "tool" and (caller := waiting.pop(str(message.get("tool_call_id")), None)):
            yield caller
        elif message["role"] != "tool":
            yield from waiting.values()
            waiting = {}
        calls = message.get("tool_calls", [])
        ids = [str(call.get("id")) for call in calls]
        if len(set(ids)) == len(calls) > 1:
            later = {"role": message["role"], "content": ""}
            waiting = {
                id: (later if id != ids[0] else message) | {"tool_calls": [call]}
                for id, call in zip(ids, calls, strict=True)
            }
        else:
            yield message
    yield from waiting.values()


def _with_thinking(message: Json) -> Json:
    """gpt-oss's template has its own name for reasoning, and takes either that or content beside a call."""
    if "reasoning_content" not in message or (message["content"] and "tool_calls" in message):
        return message
    return {"thinking": message["reasoning_content"]} | message


def for_template(dialect: Dialect, messages: list[Json], tools: list[Json]) -> tuple[list[Json], Json]:
    """The messages, and the template's variables for the tools."""
    if not dialect.reads_tools:
        return _spelled_out(messages, tools) if tools else messages, {}
    if dialect.format == "mistral":
        messages = list(map(_with_mistral_ids, messages))
    if dialect.format in ("llama3", "gpt-oss"):
        messages = list(_one_call_each(messages))
    if dialect.format == "gpt-oss":
        messages = list(map(_with_thinking, messages))
        tools = [tool | {"function": {"description": ""} | tool["function"]} for tool in tools]
    return messages, {"tools": tools} if tools else {}
