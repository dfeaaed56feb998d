"""Answers and chats on a terminal. The text goes to stdout, and all else to stderr."""

import contextlib
import io
import queue
import sys
import threading
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm

from nibble import Error, PromptEmbeddings
from nibble.llm.engine import Engine, Event, Job, Sampling, Summary


class Screen:
    """Keeps bars and an answer apart. Kernels may be built after the first token, and a bar erases its line."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._bar: tqdm[Any] | None = None
        self._stage = ""
        self._answering = False

    def show_progress(self, stage: str, done: int, total: int) -> None:
        with self._lock:
            if self._answering:
                return
            if stage != self._stage and not sys.stderr.isatty():
                print(f"{stage}...", file=sys.stderr)
            self._stage = stage
            if self._bar is None:
                self._bar = tqdm(desc=stage, total=total, leave=False, disable=None, unit="")
            self._bar.update(done - self._bar.n)
            if done == total:
                self._close_bar()

    def write(self, text: str, *, last: bool = False) -> None:
        with self._lock:
            self._close_bar()
            print(text, end="\n" if last else "", flush=True)
            self._answering = not last

    def _close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


SCREEN = Screen()


class ProgressBars:
    """A `progress` option that draws a bar for each stage, or without a terminal names the stage."""

    def __call__(self, stage: str, done: int, total: int) -> None:
        SCREEN.show_progress(stage, done, total)


def read_input_as_saved() -> None:
    """Makes a file or pipe on standard input UTF-8, without its byte-order mark and with any line endings."""
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)


def closing_line(summary: Summary, device: str) -> str:
    times = summary.times
    line = f"{len(times)} tokens on {device}"
    if times:
        line += f": time to first token {times[0]:.2f} s"
    if len(times) > 1:
        line += f", then {(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s"
    if summary.reused_tokens > 1:
        line += f"; {summary.reused_tokens} of the prompt's {summary.prompt_tokens} reused"
    return line + {"stop": "", "length": "; cut at the token limit", "cancelled": "; interrupted"}[summary.reason]


def answer(
    engine: Engine, prompt: list[int], sampling: Sampling, embeddings: Sequence[PromptEmbeddings] = ()
) -> tuple[str, Summary]:
    """Prints the answer as it comes. Ctrl-C ends it early."""
    events: queue.SimpleQueue[Event] = queue.SimpleQueue()
    job, text = Job(prompt, sampling, (), events.put, embeddings=embeddings), ""
    engine.submit(job)
    while True:
        try:
            event = events.get()
            if not isinstance(event, str):
                break
            text += event
            SCREEN.write(event)
        except KeyboardInterrupt:
            engine.cancel(job)
    SCREEN.write("", last=True)
    if isinstance(event, Exception):
        raise event
    print(f"[{closing_line(event, engine.device)}]", file=sys.stderr, flush=True)
    return text, event


def chat(engine: Engine, start: list[dict[str, str]], sampling: Sampling) -> None:
    if engine.vocabulary.template is None:
        raise Error("the model has no chat template; `nibble-llm generate` continues a text")
    if interactive := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  Importing it gives input() line editing.
        print("Ctrl-C stops an answer, /clear starts afresh, and Ctrl-D or /exit ends the chat.", file=sys.stderr)
    messages = start
    while True:
        try:
            line = input("> " if interactive else "")
        except EOFError:
            return
        except KeyboardInterrupt:
            print("\nCtrl-D ends the chat.", file=sys.stderr)
            continue
        if line.strip() == "/exit":
            return
        if line.strip() == "/clear":
            messages = start
        elif line.strip():
            asked = [*messages, {"role": "user", "content": line}]
            try:
                text, _ = answer(engine, engine.vocabulary.encode_chat(asked), sampling)
                messages = [*asked, {"role": "assistant", "content": text}]
            except Error as error:
                print(f"nibble-llm: {error}. That message was left out; /clear starts afresh.", file=sys.stderr)
