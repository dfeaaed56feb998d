"""Servers in this process, for the tiny model under the tokens and templates of each format of tool calls."""

import contextlib
import json
import socket
import threading
from collections import deque

import openai
import uvicorn
from conftest import tokenizer_description

from nibble.llm.engine import Engine, Sampling
from nibble.llm.server import Settings, make_app
from nibble.llm.text import Vocabulary

CALLS = "{% for call in m.tool_calls %}{{ call.id }} {{ call.function.name }}{{ call.function.arguments | tojson }}"
BODY = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|start|>{{ m.role }} {{ m.tool_call_id }}\n"
    "{{ m.thinking }}{{ m.content }}" + CALLS + "{% endfor %}{{ eos_token }}{% endfor %}<|start|>assistant"
)
THINKING = "{% if think %}\n<think>\n{% elif think is false %}\n<think></think>{% endif %}"
# The template, the special tokens, and the added tokens that are not special.
MODELS = {
    "qwen": ("{# <tool_call> #}" + BODY + THINKING, [], ["<tool_call>", "</tool_call>", "<think>", "</think>"]),
    "spelled": ("{# <tool_call> #}" + BODY + THINKING, [], []),
    "llama3": ("{# <|start_header_id|> #}" + BODY, ["<|python_tag|>", "<|eom_id|>"], []),
    "mistral": ("{# [TOOL_CALLS] #}" + BODY, ["[TOOL_CALLS]"], []),
    "mistral3": ("{# [TOOL_CALLS] [CALL_ID] [ARGS] #}" + BODY, ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"], []),
    "gpt-oss": (BODY, ["<|channel|>", "<|constrain|>", "<|message|>", "<|call|>", "<|return|>"], []),
    "toolless": ("{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}{% endfor %}<|start|>", [], []),
}


def vocabulary_of(kind, folder):
    template, special, added = MODELS[kind]
    description = tokenizer_description()
    pieces = list(description["model"]["vocab"])
    for number, tag in enumerate([*special, *added], 258):
        pieces[number] = tag
        flags = {"id": number, "content": tag, "special": tag in special}
        description["added_tokens"].append(description["added_tokens"][0] | flags)
    description["model"]["vocab"] = {piece: number for number, piece in enumerate(pieces)}
    config = {"eos_token": "<|return|>" if kind == "gpt-oss" else "<|end|>", "chat_template": template}
    (folder / "tokenizer.json").write_text(json.dumps(description))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return Vocabulary(folder)


def mask_of(token):
    return (1 << token).to_bytes(128, "little")


class Script:
    """A constraint that allows one text."""

    def __init__(self, tokens):
        self.first_mask, self._rest = mask_of(tokens[0]), deque(tokens[1:])

    def advance(self, _, then):
        then(mask_of(self._rest.popleft()) if self._rest else None)


class Puppet(Engine):
    """The model says `script`, if there is one and the request has no grammar."""

    script = None

    def submit(self, *jobs):
        self.prompt = b"".join(map(self.vocabulary.tokenizer.piece, jobs[0].prompt)).decode(errors="replace")
        for job in jobs:
            if self.script and not job.constraint:
                job.constraint = Script([*self.vocabulary.encode(self.script), *self.vocabulary.end_tokens])
        super().submit(*jobs)


@contextlib.contextmanager
def client_of(engine, **settings):
    """OpenAI's client, with the server's `port` and `engine`."""
    app = make_app(
        engine, Settings("tiny", Sampling(), settings.pop("api_key", None), 1 << 20, log_requests=False, **settings)
    )
    host = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    port, thread = listener.getsockname()[1], threading.Thread(target=host.run, args=([listener],))
    thread.start()
    try:
        with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="key", max_retries=0) as client:
            client.port, client.engine = port, engine
            yield client
    finally:
        host.should_exit = True
        thread.join()


def tool(name, parameters=None, **more):
    return {
        "type": "function",
        "function": {"name": name, **({"parameters": parameters} if parameters else {}), **more},
    }


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
