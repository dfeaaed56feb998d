"""The server's lines on stderr."""

import contextlib
import select
import sys

_dropped = 0


def _has_room() -> bool:
    try:
        return bool(select.select([], [sys.stderr], [], 0)[1])
    except (OSError, ValueError, TypeError):  # It is no file.
        return True


def log(line: str) -> None:
    """A pipe that nobody reads must not stop the server, so lines that find it full are only counted."""
    global _dropped
    if not _has_room():
        _dropped += 1
        return
    note = f"nibble-llm: {_dropped} lines were left out, since stderr was full\n" if _dropped else ""
    _dropped = 0
    with contextlib.suppress(OSError):
        print(f"{note}nibble-llm: {line}\n", end="", file=sys.stderr, flush=True)
