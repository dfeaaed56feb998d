"""Shows whether an engine's memory stays level over many requests of random lengths.

    python tools/bench/soak.py MODEL [--requests 10000] [--device GPU]

Prints the process's resident memory and the KV cache's size after each tenth of the requests.
"""

import argparse
import os
import random
from pathlib import Path

import nibble


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--device", default="")
    parser.add_argument("--requests", type=int, default=10000)
    parser.add_argument("--concurrency", type=int, default=64)
    parser.add_argument("--longest-prompt", type=int, default=200)
    parser.add_argument("--longest-answer", type=int, default=20)
    given = parser.parse_args()

    model = nibble.Core().compile_model(given.model, given.device)
    engine, draw = model.create_engine(), random.Random(1)
    vocabulary = range((model.output().shape or [0])[-1])
    added = ended = reported = 0
    print("requests  resident_MB  kv_cache_MB  used_pages  cached_pages")
    while ended < given.requests:
        while added < min(ended + given.concurrency, given.requests):
            request = engine.add(
                draw.choices(vocabulary, k=draw.randint(1, given.longest_prompt)),
                max_new_tokens=draw.randint(1, given.longest_answer),
                temperature=draw.choice((0, 0.8)),
                repetition_penalty=draw.choice((1, 1.2)),
            )
            added += 1
            if added % 10 == 0:
                engine.cancel(request - 5)
        for event in engine.step():
            if event.error:
                raise event.error
            ended += event.end is not None
        if 10 * ended // given.requests > reported:
            reported, pool = 10 * ended // given.requests, engine.statistics()
            print(
                f"{ended:8}  {resident_megabytes():11.1f}  {pool.kv_cache_bytes / 1e6:11.1f}  "
                f"{pool.used_pages:10}  {pool.cached_pages:12}",
                flush=True,
            )


if __name__ == "__main__":
    main()
