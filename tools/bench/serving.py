"""Measures what serving costs: `nibble-llm serve` streaming to many clients, beside the bare engine under that load.

    python serving.py MODEL_DIR [--device GPU] [--clients 1,8,32] [--context 512] [--tokens 256] [--constrained]

All clients ask at once, with random prompts that share nothing. "Decoding" is their tokens/s together while all of
them get tokens, and "in all" includes the prompts. Each figure is the median of the rounds, after one to warm up.
A folder without a tokenizer, as `nibble bench --synthetic NAME FOLDER` leaves it, is served with a word for each token.

With --constrained it measures instead how much one request with a JSON schema slows the clients, beside a free request
in its place. The rounds of the two alternate.
"""

import argparse
import bisect
import contextlib
import itertools
import json
import math
import random
import re
import selectors
import shutil
import socket
import statistics
import string
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import nibble
from nibble.llm.text import TextStream, Vocabulary

# It never ends, and its masks change often: keys, numbers, and strings whose bound on the length rules tokens out.
FIELDS = {
    "name": {"type": "string", "maxLength": 24},
    "kind": {"enum": ["city", "river", "peak"]},
    "height": {"type": "integer", "minimum": 0, "maximum": 9000},
    "remark": {"type": "string", "maxLength": 120},
}
ITEM = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
SCHEMA = {"type": "array", "items": ITEM, "minItems": 10000}


@dataclass
class Answer:
    pieces: list[str] = field(default_factory=list)
    arrivals: list[tuple[float, float]] = field(default_factory=list)
    """The seconds since the clients asked, and how many tokens came then."""

    @property
    def text(self) -> str:
        return "".join(self.pieces)


def with_tokenizer(model: Path, scratch: Path, size: int) -> Path:
    if (model / "tokenizer.json").exists():
        return model
    for path in model.iterdir():
        (scratch / path.name).symlink_to(path.resolve())
    # The bytes, so that a grammar can spell anything, and then words of 2 to 9 letters after a space.
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    pieces = dict.fromkeys(map(chr, [*printable, *range(256, 512 - len(printable))]))
    draw = random.Random(0)
    while len(pieces) < size:
        pieces["\u0120" + "".join(draw.choices(string.ascii_lowercase, k=draw.randint(2, 9)))] = None
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    vocab = {piece: token for token, piece in enumerate(pieces)}
    model_part = {"type": "BPE", "vocab": vocab, "merges": [], "ignore_merges": True}
    description = {"version": "1.0", "pre_tokenizer": byte_level, "decoder": byte_level, "model": model_part}
    (scratch / "tokenizer.json").write_text(json.dumps(description))
    return scratch


@contextlib.contextmanager
def serving(folder: Path, *options: str) -> Iterator[int]:
    """The server's port."""
    command = [sys.executable, "-m", "nibble.llm", "serve", str(folder), "--port", "0", "--no-request-log", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr or []:
                print(line, end="", file=sys.stderr)
                if found := re.search(r"http://\S+:(\d+)/v1", line):
                    threading.Thread(target=shutil.copyfileobj, args=(server.stderr, sys.stderr), daemon=True).start()
                    yield int(found[1])
                    return
            sys.exit("the server did not start")
        finally:
            server.terminate()


def bare_answers(engine: nibble.Engine, vocabulary: Vocabulary, prompts: list[list[int]], tokens: int) -> list[Answer]:
    steps, start = [], time.perf_counter()
    streams = {engine.add(prompt, max_new_tokens=tokens): TextStream(vocabulary, prompt) for prompt in prompts}
    while not engine.idle():
        steps.append((engine.step(), time.perf_counter() - start))
    answers = {request: Answer() for request in streams}
    for events, seconds in steps:
        for event in events:
            if event.token is None:
                sys.exit(f"a request failed: {event.error}")
            answers[event.request].pieces.append(streams[event.request].push(event.token))
            answers[event.request].arrivals.append((seconds, 1))
    return list(answers.values())


def exchange(port: int, bodies: list[bytes]) -> list[list[tuple[float, bytes]]]:
    """What arrived for each request, and when. It parses nothing, so that the clients are never the limit."""
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Type: application/json"
    replies: list[list[tuple[float, bytes]]] = [[] for _ in bodies]
    with selectors.DefaultSelector() as selector, contextlib.ExitStack() as stack:
        clients = [stack.enter_context(socket.create_connection(("127.0.0.1", port))) for _ in bodies]
        start = time.perf_counter()
        for client, body, reply in zip(clients, bodies, replies, strict=True):
            client.sendall(b"%b\r\nContent-Length: %d\r\n\r\n%b" % (head, len(body), body))
            selector.register(client, selectors.EVENT_READ, (client, reply))
        while selector.get_map():
            for key, _ in selector.select():
                client, reply = key.data
                if data := client.recv(1 << 16):
                    reply.append((time.perf_counter() - start, data))
                else:
                    selector.unregister(client)
    return replies


def parse(reply: list[tuple[float, bytes]], vocabulary: Vocabulary, tokens: int) -> Answer:
    whole = b"".join(data for _, data in reply)
    ends = list(itertools.accumulate(len(data) for _, data in reply))
    # The server never cuts an event between two of HTTP's chunks.
    events = [(json.loads(found[1]), found.end()) for found in re.finditer(rb"data: (\{.*\})\n\n", whole)]
    usage = events[-1][0].get("usage") if events else None
    if not usage or usage["completion_tokens"] != tokens or usage["prompt_tokens_details"]["cached_tokens"] > 1:
        sys.exit(f"a reply does not end with {tokens} tokens from a fresh prompt: {whole[-400:]!r}")
    texts = [(choice["text"], end) for event, end in events for choice in event["choices"] if choice["text"]]
    # A chunk does not say how many tokens it holds. Encoding tells: exactly for words, and nearly for other text.
    counts = [len(vocabulary.encode(text, add_special_tokens=False)) for text, _ in texts]
    times, scale = [reply[bisect.bisect_left(ends, end)][0] for _, end in texts], tokens / sum(counts)
    return Answer([text for text, _ in texts], [(at, count * scale) for at, count in zip(times, counts, strict=True)])


def body_of(prompt: list[int], tokens: int, **more: object) -> bytes:
    fields = {"max_tokens": tokens, "temperature": 0, "repetition_penalty": 1, "ignore_eos": True}
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    return json.dumps({"prompt": prompt, **fields, **stream, **more}).encode()


def served_answers(port: int, vocabulary: Vocabulary, prompts: list[list[int]], tokens: int) -> list[Answer]:
    replies = exchange(port, [body_of(prompt, tokens) for prompt in prompts])
    return [parse(reply, vocabulary, tokens) for reply in replies]


def check(bare: list[Answer], served: list[Answer]) -> int:
    """How many texts are the same. Requests that meet in other steps round differently, and part at a near tie."""
    pairs = list(zip(bare, served, strict=True))
    same = sum(own.text == other.text for own, other in pairs)
    same_start = sum(other.text.startswith(next(filter(None, own.pieces))) for own, other in pairs)
    if (len(pairs) == 1 and same == 0) or 2 * same_start < len(pairs):
        sys.exit("the served texts differ from the bare engine's")
    return same


def rates(answers: list[Answer]) -> tuple[float, float]:
    """Tokens/s while all are decoding, and in all."""
    first, last = max(answer.arrivals[0][0] for answer in answers), min(answer.arrivals[-1][0] for answer in answers)
    arrivals = [arrival for answer in answers for arrival in answer.arrivals]
    decoded = sum(count for at, count in arrivals if first < at <= last)
    in_all = sum(count for _, count in arrivals) / max(arrivals)[0]
    return decoded / (last - first) if last > first else math.nan, in_all


def fresh_prompts(size: int, length: int) -> Iterator[list[int]]:
    # Not the first token or the last: the server warms up with those, and would reuse them.
    usable, draw = range(1, size - 1), random.Random(0)
    return ([first, *draw.choices(usable, k=length - 1)] for first in itertools.cycle(draw.sample(usable, len(usable))))


def late_masks(port: int) -> float:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as reply:
        return float(re.findall(r"^nibble_late_masks_total (\S+)", reply.read().decode(), re.MULTILINE)[0])


def measure_constraint(args: argparse.Namespace, scratch: Path) -> None:
    size = (nibble.Core().compile_model(args.model, args.device).output().shape or [0])[-1]
    folder, prompts = with_tokenizer(args.model, scratch, size), fresh_prompts(size, args.context)
    vocabulary, tokens = Vocabulary(folder), args.tokens
    constraint: dict[str, object] = {
        "response_format": {"type": "json_schema", "json_schema": {"name": "list", "schema": SCHEMA}}
    }
    # Random weights would spend much of the answer on white space, whose masks are the cheapest.
    constraint["logit_bias"] = {vocabulary.encode(space, add_special_tokens=False)[-1]: -100 for space in " \t\n"}
    limits = "--context", str(args.context + tokens), "--max-sequences", str(max(args.clients) + 1)

    def run(port: int, clients: int, fields: dict[str, object]) -> tuple[float, float]:
        """The clients' tokens/s together while all decode, and those of the one more."""
        bodies = [body_of(next(prompts), tokens, **more) for more in [fields, *[{}] * clients]]
        one, *others = (parse(reply, vocabulary, tokens) for reply in exchange(port, bodies))
        if fields and not re.match(r'\[\s*\{\s*"name"', one.text):
            sys.exit(f"the constrained answer starts with {one.text[:40]!r}")
        return rates(others)[0], rates([one])[0]

    with serving(folder, "--device", args.device, *limits) as port:
        print("clients | beside a free one  a constrained one  slowdown | its own: free  constrained | late masks")
        for clients in args.clients:
            late = late_masks(port)
            rounds = [(*run(port, clients, {}), *run(port, clients, constraint)) for _ in range(1 + args.rounds)]
            free, own_free, beside, own = map(statistics.median, zip(*rounds[1:], strict=True))
            print(
                f"{clients:7} | {free:17.1f} {beside:18.1f} {1 - beside / free:9.1%} | "
                f"{own_free:13.1f} {own:12.1f} | {(late_masks(port) - late) / len(rounds) / tokens:10.1%}",
                flush=True,
            )


def measure(args: argparse.Namespace, scratch: Path) -> None:
    model = nibble.Core().compile_model(args.model, args.device)
    size, most = (model.output().shape or [0])[-1], max(args.clients)
    folder, fresh = with_tokenizer(args.model, scratch, size), fresh_prompts(size, args.context)
    vocabulary, engine = Vocabulary(folder), model.create_engine(max_sequences=most)
    limits = "--context", str(args.context + args.tokens), "--max-sequences", str(most)
    with serving(folder, "--device", args.device, *limits) as port:
        print("clients | decoding: bare   served  share | in all: bare   served  share | same text | tokens a chunk")
        for clients in args.clients:
            rounds, same, chunks = [], 0, 0
            for _ in range(1 + args.rounds):
                prompts = list(itertools.islice(fresh, clients))
                bare = bare_answers(engine, vocabulary, prompts, args.tokens)
                served = served_answers(port, vocabulary, prompts, args.tokens)
                same, chunks = same + check(bare, served), chunks + sum(len(answer.pieces) for answer in served)
                rounds.append((*rates(bare), *rates(served)))
            decoding, in_all, served_decoding, served_in_all = map(statistics.median, zip(*rounds[1:], strict=True))
            answers = clients * len(rounds)
            print(
                f"{clients:7} | {decoding:14.1f} {served_decoding:8.1f} {served_decoding / decoding:6.1%} | "
                f"{in_all:12.1f} {served_in_all:8.1f} {served_in_all / in_all:6.1%} | "
                f"{f'{same}/{answers}':>9} | {answers * args.tokens / chunks:14.2f}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--device", default="")
    parser.add_argument("--clients", type=lambda text: [int(count) for count in text.split(",")], default=[1])
    parser.add_argument("--context", type=int, default=512, help="the tokens of each prompt")
    parser.add_argument("--tokens", type=int, default=256, help="the tokens of each answer")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--constrained", action="store_true", help="measure what one request with a schema costs")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (measure_constraint if args.constrained else measure)(args, Path(scratch))


if __name__ == "__main__":
    main()
