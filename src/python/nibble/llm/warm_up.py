"""Has the kernels built before the first prompt comes. Each bucket of rows in a step has kernels of its own."""

import contextlib
import time

from nibble import Engine, OutOfMemory

PROBE = [0]
"""The smallest prompt. A model that cannot continue it does not start."""
BUCKETS = 2, 4, 8, 16, 24, 32
# What is left after this long is built when it is first needed.
MOST_SECONDS = 10


def _run(
    engine: Engine, prompts: list[list[int]], tokens: int, bias: dict[int, float] | None = None
) -> list[Exception]:
    for prompt in prompts:
        engine.add(prompt, max_new_tokens=tokens, logit_bias=bias)
    errors = []
    while not engine.idle():
        errors += [event.error for event in engine.step() if event.error is not None]
    return errors


def warm_up(engine: Engine, sequences: int, long_prompt: list[int], drafts: bool = False) -> None:
    """For one sequence that decodes, and if `sequences` allows more, for drafts, a few and a chunk of a prompt."""
    if errors := _run(engine, [PROBE], 1):
        raise errors[0]
    # From here on, a failure is left for the request that meets it to report.
    _run(engine, [PROBE], 2)
    if sequences == 1:
        return
    deadline = time.monotonic() + MOST_SECONDS
    # An answer that repeats itself is drafted, as far as its length allows.
    for tokens in (10, 5, 3) if drafts else ():
        with contextlib.suppress(OutOfMemory):
            _run(engine, [PROBE * 3], tokens, {PROBE[0]: 1e4})
    for prompts in *([PROBE] * min(count, sequences) for count in BUCKETS), [long_prompt]:
        if time.monotonic() < deadline:
            with contextlib.suppress(OutOfMemory):
                _run(engine, prompts, 2)
