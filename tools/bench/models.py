"""Times synthetic models one after another, and prints a Markdown table of them.

    python tools/bench/models.py [--nibble PROGRAM] [MODEL ...] [-- options of `nibble bench` for all]

A MODEL is a preset or a config.json, with options of its own in the same argument: "mistral-7b --sym --group-size 32".
Without any it times eight, the largest of which has 18 GB. A model that fails gets a row with the cause, and makes the
exit status 1.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

MODELS = [
    "qwen2-7b",
    "llama-3-8b",
    "llama-3.2-1b",
    "qwen3-4b",
    "phi-3-mini",
    "mistral-7b --sym --group-size 32",
    "qwen3-32b",
    "qwen3-30b-a3b",
]


def integers(text: str) -> list[int]:
    return [int(piece) for piece in text.split(",") if piece]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS, metavar="MODEL")
    parser.add_argument("--nibble", default="nibble", help="the program")
    parser.add_argument("--context", type=int, default=512, help="for decoding and for requests together (512)")
    parser.add_argument("--first-token", type=integers, default=[16, 64, 128], help="prompt lengths (16,64,128)")
    parser.add_argument("--prefill", type=integers, default=[4096], help="prompt lengths (4096)")
    parser.add_argument("--concurrency", type=integers, default=[8, 32, 128], help="request counts (8,32,128)")
    parser.add_argument("--check", action="store_true", help="also compare the logits with the unfused graph's")
    parser.add_argument("--warm", action="store_true", help="first build kernels for all models at once, on two layers")
    parser.add_argument("--json", type=Path, help="keep the whole reports in this file")
    end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    return parser.parse_args(sys.argv[1:end], argparse.Namespace(common=sys.argv[end + 1 :]))


def bench(given: argparse.Namespace, model: str, *more: str) -> dict[str, Any]:
    """The report, or the cause under "error"."""
    contexts = dict.fromkeys([given.context, *given.first_token, *given.prefill])
    command = [given.nibble, "bench", "--json", "--synthetic", *shlex.split(model), *given.common, *more]
    command += ["--context", ",".join(map(str, contexts))]
    if given.concurrency:
        command += ["--concurrency", ",".join(map(str, given.concurrency)), "--concurrency-context", str(given.context)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode != 0:
        return {"error": " ".join(done.stderr.strip().splitlines()[-2:]) or f"exit status {done.returncode}"}
    return dict(json.loads(done.stdout))


def columns(given: argparse.Namespace, report: dict[str, Any]) -> dict[str, str]:
    after = {row["context"]: row for row in report["tokens"]}
    decode = after[given.context]
    cells = {
        "GB": f"{report['weight_bytes'] / 1e9:.1f}",
        "decode, tokens/s": f"{decode['decode_tokens_per_s']:,.0f}",
        "of the ceiling": f"{decode['share_of_ceiling']:.0%}",
        "launches": str(decode["launches_per_token"]),
    }
    cells |= {f"first token after {n}, ms": f"{after[n]['time_to_first_token_ms']:.1f}" for n in given.first_token}
    cells |= {f"prefill of {n:,}, tokens/s": f"{after[n]['prefill_tokens_per_s']:,.0f}" for n in given.prefill}
    for row in report.get("concurrency", []):
        if row["context"] == given.context:
            cells[f"{row['requests']} requests, tokens/s"] = f"{row['decode_tokens_per_s']:,.0f}"
    if "check" in report:
        cells["error"] = f"{report['check']['error_against_unfused_f32']:.1e}"
    return cells


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    given = parse_arguments()
    if given.warm:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            brief = ["--layers", "2", "--no-check", "--niter", "1", "--max-new-tokens", "3"]
            list(pool.map(lambda model: bench(given, model, *brief), given.models))
    reports: dict[str, dict[str, Any]] = {}
    headed = False
    for model in given.models:
        report = reports[model] = bench(given, model, "--check" if given.check else "--no-check")
        if given.json:
            given.json.write_text(json.dumps(reports, indent=1))
        if "error" in report:
            print_row(model, report["error"])
            continue
        cells = columns(given, report)
        if not headed:
            print(f"{report['device']}, decoding at context {given.context}\n")
            print_row("model", *cells)
            print_row("---", *["---:"] * len(cells))
            headed = True
        print_row(model, *cells.values())
    sys.exit(any("error" in report for report in reports.values()))


if __name__ == "__main__":
    main()
