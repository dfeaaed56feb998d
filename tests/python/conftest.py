"""The tests need the package importable, and the command `nibble` on the PATH."""

import io
import json
import signal
import subprocess

import pytest
from released_support import scripted_model

from nibble.llm import cli

SPECIAL = ["<|start|>", "<|end|>"]
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


@pytest.fixture(autouse=True, scope="session")
def _interruptible():
    # A shell's background job ignores Ctrl-C, and so would the tests of it and the programs that they start.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def tokenizer_description():
    """A token for each byte, which it is the number of; two special ones; and words up to the model's 1000."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    pieces = [chr(byte if byte in visible else 256 + hidden.index(byte)) for byte in range(256)] + SPECIAL
    pieces += [f"{pieces[32]}w{number}" for number in range(len(pieces), 1000)]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    return {
        "version": "1.0",
        "added_tokens": [{"id": 256 + number, "content": text} | flags for number, text in enumerate(SPECIAL)],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {piece: number for number, piece in enumerate(pieces)}, "merges": []},
    }


@pytest.fixture(scope="session")
def language_model(tmp_path_factory):
    """Random weights, so its answers are nonsense, and the same every time."""
    folder = tmp_path_factory.mktemp("models") / "tiny"
    options = ["--niter", "1", "--context", "40", "--max-new-tokens", "3", "--no-check"]
    subprocess.run(["nibble", "bench", "--synthetic", "qwen2-tiny", folder, *options], check=True, capture_output=True)
    for name, content in {
        "tokenizer": tokenizer_description(),
        "tokenizer_config": {"eos_token": {"content": "<|end|>"}, "chat_template": TEMPLATE},
        "config": {"max_position_embeddings": 30000},
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


@pytest.fixture
def with_files(language_model, tmp_path):
    """The same model with some files added or replaced."""

    def make(**files):
        for name, content in files.items():
            (tmp_path / f"{name}.json").write_text(content if isinstance(content, str) else json.dumps(content))
        for path in language_model.iterdir():
            if not (tmp_path / path.name).exists():
                (tmp_path / path.name).symlink_to(path)
        return tmp_path

    return make


@pytest.fixture
def scripted(tmp_path_factory):
    """Makes a model that answers from a script."""
    return lambda script=(), **files: scripted_model(tmp_path_factory.mktemp("scripted"), script, **files)


@pytest.fixture
def run_llm(monkeypatch, capsys):
    """nibble-llm in this process: its exit status, stdout and stderr."""

    def run(*arguments, typed=b""):
        monkeypatch.setattr("sys.argv", ["nibble-llm", *map(str, arguments)])
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(typed), "utf-8", newline="\n"))
        return cli.main(), *capsys.readouterr()

    return run
