"""Measures what serving costs: decoding through `nibble-llm serve`, streamed to a client, beside the bare token loop.

    python serving.py MODEL_DIR [--device GPU] [--tokens 256]

The two take turns and must give the same text; each figure is the median of the rounds. A folder without a tokenizer,
as `nibble bench --synthetic NAME FOLDER` leaves it, is served with a word for each token.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import nibble
from nibble.llm.text import TextStream, Vocabulary

PROMPT = "The numbers from one to a thousand are one, two, three, four,"
ROUNDS = 9
WORDS = 152064


def with_tokenizer(model: Path, scratch: Path) -> Path:
    if (model / "tokenizer.json").exists():
        return model
    for path in model.iterdir():
        (scratch / path.name).symlink_to(path.resolve())
    words = {f"w{token}": token for token in range(WORDS)}
    # Not token 0: the server warms up with it, and would reuse what other kernels computed, with other roundings.
    description = {
        "version": "1.0",
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": words, "unk_token": "w1"},
    }
    (scratch / "tokenizer.json").write_text(json.dumps(description))
    return scratch


def served_answer(url: str, tokens: int) -> tuple[str, int, float]:
    """The text, its tokens and their number a second."""
    body = {"prompt": PROMPT, "max_tokens": tokens, "temperature": 0, "repetition_penalty": 1}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    request = urllib.request.Request(
        f"{url}/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.urlopen(request) as response:
        chunks = [(time.perf_counter(), line) for line in response if line.startswith(b"data: {")]
    events = [json.loads(line[6:]) for _, line in chunks]
    text = "".join(choice["text"] for event in events for choice in event["choices"])
    count = int(events[-1]["usage"]["completion_tokens"])
    return text, count, (count - 1) / (chunks[-1][0] - chunks[1][0])  # The first chunk holds no token.


def address_of(server: "subprocess.Popen[str]") -> str:
    for line in server.stderr or []:
        print(line, end="", file=sys.stderr)
        if found := re.search(r"http://\S+", line):
            return found[0]
    sys.exit("the server did not start")


def measure(model: Path, device: str, tokens: int) -> None:
    vocabulary = Vocabulary(model)
    prompt = vocabulary.encode(PROMPT)
    command = [sys.executable, "-m", "nibble.llm", "serve", str(model), "--device", device, "--port", "0"]
    bare, served = [], []
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = address_of(server)
            generator = nibble.Core().compile_model(model, device).create_generator()
            for _ in range(ROUNDS):
                text, count, speed = served_answer(url, tokens)
                answer = generator.generate(prompt, max_new_tokens=count)
                stream = TextStream(vocabulary, prompt)
                if text != "".join(map(stream.push, answer.tokens)) + stream.finish():
                    sys.exit("the served text differs from the bare loop's")
                served.append(speed)
                bare.append((count - 1) / (answer.times[-1] - answer.times[0]))
        finally:
            server.terminate()
    alone, through = statistics.median(bare), statistics.median(served)
    print(f"{count} tokens: {alone:.1f} tokens/s bare, {through:.1f} served; that costs {1 - through / alone:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--device", default="")
    parser.add_argument("--tokens", type=int, default=256)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        measure(with_tokenizer(args.model, Path(scratch)), args.device, args.tokens)


if __name__ == "__main__":
    main()
