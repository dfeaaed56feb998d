"""Models and commands for the programs written against commit 1ee4476.

Never edit this file to follow a change: if it fails, the change broke a promise to users.
"""

import contextlib
import http.client
import json
import re
import subprocess
import sys

import numpy as np

COMMAND = [sys.executable, "-m", "nibble.llm"]
SPECIAL = ["<unk>", "<|start|>", "<|end|>", "<|note|>"]
PIECES = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "alpha", "beta", "gamma", "▁word"]
TOKEN = {piece: number for number, piece in enumerate(PIECES)}
START, END, NOTE, ALPHA, BETA, GAMMA = (TOKEN[piece] for piece in [*SPECIAL[1:], "alpha", "beta", "gamma"])
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant:{% endif %}"
)


def spelled(text):
    """The tokens of a text: one for each byte, and "▁" for a space."""
    return [TOKEN["▁"] if byte == 32 else len(SPECIAL) + byte for byte in text.encode()]


def tokenizer_description():
    """In SentencePiece's style, with byte fallback."""
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    return {
        "version": "1.0",
        "added_tokens": [{"id": TOKEN[text], "content": text} | flags for text in SPECIAL],
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"type": "BPE", "vocab": dict(TOKEN), "merges": [], "byte_fallback": True, "unk_token": "<unk>"},
    }


def write_ir(path, layers, weights=b""):
    """A layer is (type, data, the positions of its inputs' layers, its output's names)."""
    text, edges = "", ""
    for number, (kind, data, inputs, names) in enumerate(layers):
        ports = "".join(f'<port id="{port}"/>' for port in range(len(inputs)))
        output = "" if kind == "Result" else f'<output><port id="9" names="{names}"/></output>'
        text += f'<layer id="{number}" name="{kind}{number}" type="{kind}"><data {data}/>'
        text += f"<input>{ports}</input>{output}</layer>"
        for port, source in enumerate(inputs):
            edges += f'<edge from-layer="{source}" from-port="9" to-layer="{number}" to-port="{port}"/>'
    path.write_text(f'<net version="11"><layers>{text}</layers><edges>{edges}</edges></net>')
    path.with_suffix(".bin").write_bytes(weights)
    return path


def scripted_model(folder, script=(), **files):
    """A language model whose logits are a table's row for the last token.

    Unless `script` maps a token to another, it answers alpha, beta, gamma and its end token. `files` are added as JSON.
    """
    size = len(PIECES)
    follows = dict.fromkeys(range(size), ALPHA) | {ALPHA: BETA, BETA: GAMMA, GAMMA: END} | dict(script)
    table = 8 * np.eye(size, dtype=np.float32)[list(follows.values())]
    variable = 'variable_id="steps" variable_type="f32" variable_shape="1"'
    layers = [
        ("Parameter", 'shape="?,?" element_type="i64"', [], "input_ids"),
        ("Const", f'element_type="f32" shape="{size},{size}" offset="8" size="{table.nbytes}"', [], ""),
        ("Const", 'element_type="i32" shape="" offset="0" size="4"', [], ""),
        ("Gather", 'batch_dims="0"', [1, 0, 2], "logits"),
        ("Result", "", [3], ""),
        ("Const", 'element_type="f32" shape="1" offset="4" size="4"', [], ""),
        ("ReadValue", variable, [5], ""),
        ("Add", "", [6, 5], ""),
        ("Assign", 'variable_id="steps"', [7], ""),
    ]
    folder.mkdir(parents=True, exist_ok=True)
    write_ir(folder / "openvino_model.xml", layers, np.array([0, 1], np.float32).tobytes() + table.tobytes())
    usual = {
        "tokenizer": tokenizer_description(),
        "tokenizer_config": {"eos_token": "<|end|>", "chat_template": TEMPLATE},
        "config": {"max_position_embeddings": 200},
    }
    for name, content in (usual | files).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def llm(*arguments, typed=b""):
    """The exit status, stdout and stderr of nibble-llm."""
    result = subprocess.run([*COMMAND, *arguments], input=typed, capture_output=True, check=False, timeout=300)
    return result.returncode, result.stdout.decode(), result.stderr.decode()


@contextlib.contextmanager
def serving(folder, *options, **popen):
    """A server's process, with its `port`."""
    command = [*COMMAND, "serve", folder, "--port", "0", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **popen) as server:
        try:
            line = next(line for line in server.stderr if line.startswith("Serving"))
            server.port = int(re.search(r"http://127\.0\.0\.1:(\d+)/v1", line)[1])
            yield server
        finally:
            server.kill()


def call(port, path, body=None, key=None):
    """The status, and the reply's JSON or the list of its events."""
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        connection.request("GET" if body is None else "POST", path, None if body is None else json.dumps(body), headers)
        response = connection.getresponse()
        text = response.read().decode()
        is_stream = response.getheader("content-type").startswith("text/event-stream")
        return response.status, events_in(text) if is_stream else json.loads(text)


def events_in(text):
    data = [event.removeprefix("data: ") for event in text.split("\n\n") if event]
    return [event if event == "[DONE]" else json.loads(event) for event in data]
