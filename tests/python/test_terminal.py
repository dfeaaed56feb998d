import contextlib
import fcntl
import os
import pty
import re
import struct
import subprocess
import sys
import termios

from released_support import ALPHA, BETA, GAMMA


def screen_after(*command):
    """The lines that a terminal shows at the end, and all that it was sent."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 50, 200, 0, 0))
    process = subprocess.Popen([*map(str, command)], stdin=subprocess.DEVNULL, stdout=theirs, stderr=theirs)
    os.close(theirs)
    sent = b""
    with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):  # EIO, once the process has gone.
        while piece := terminal.read(4096):
            sent += piece
    text = sent.decode(errors="replace")
    assert process.wait() == 0, text
    lines, column = [""], 0
    for piece in re.findall(r"\x1b\[K|.", text, re.DOTALL):
        if piece == "\n":
            lines.append("")
        elif piece == "\r":
            column = 0
        elif piece == "\x1b[K":
            lines[-1] = lines[-1][:column]
        else:
            lines[-1] = lines[-1][:column].ljust(column) + piece + lines[-1][column + 1 :]
            column += 1
    return [line.strip() for line in lines], text


def test_no_bar_erases_the_first_token_of_nibble(scripted, monkeypatch, tmp_path):
    # This model's plain variable keeps steps from being queued ahead, and with a dump each new shape draws a bar.
    monkeypatch.setenv("NIBBLE_DUMP_DIR", str(tmp_path))
    lines, sent = screen_after("nibble", "generate", scripted(), "--ids", "1,2,3", "--max-new-tokens", 3)
    assert "Building kernels" in sent
    assert f"{ALPHA},{BETA},{GAMMA}" in lines


BUILDS_IN_AN_ANSWER = """
from nibble.llm.terminal import SCREEN, ProgressBars

for answer in "first", "second":
    ProgressBars()(f"Before the {answer}", 1, 2)
    SCREEN.write(answer)
    ProgressBars()("Building kernels", 1, 1)
    SCREEN.write(" answer", last=True)
"""


def test_bars_of_nibble_llm_are_drawn_only_between_answers():
    lines, sent = screen_after(sys.executable, "-c", BUILDS_IN_AN_ANSWER)
    assert lines == ["first answer", "second answer", ""]
    assert "Before the second" in sent
