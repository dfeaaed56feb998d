"""Works out the link speed from which `--split experts` pays, for one layer, from the times of its parts.

It prints GB/s, for each rank and in each direction. The defaults are Qwen3-30B-A3B on an H200: see docs/ranks.md.
"""

import argparse
import math
from dataclasses import dataclass
from itertools import pairwise

RANKS = 2, 4, 8, 16, 32, 64
# What a round does besides the products: copies across the bus, commands on the device, and calls of MPI.
COPIES, COMMANDS, SWAPS = 5, 11, 4


@dataclass(frozen=True)
class Layer:
    experts: int
    top_k: int
    width: int
    hidden: int

    @staticmethod
    def parse(text: str) -> "Layer":
        layer = Layer(*map(int, text.split(",")))
        if min(layer.top_k, layer.width, layer.hidden) < 1 or layer.top_k > layer.experts:
            raise ValueError(text)
        return layer

    def bytes_sent(self, tokens: int, ranks: int) -> float:
        """A row goes once to each other rank that holds any of its experts, and a result returns for each slot."""
        elsewhere = self.experts - self.experts / ranks
        missed = math.prod(max(elsewhere - i, 0) / (self.experts - i) for i in range(self.top_k))
        return 4 * self.width * tokens * (ranks - 1) * (1 - missed + self.top_k / ranks)


def times(text: str) -> list[tuple[float, float]]:
    points = sorted({float(tokens): float(us) for tokens, us in (pair.split("=") for pair in text.split(","))}.items())
    if len(points) < 2 or points[0][0] <= 0:
        raise ValueError(text)
    return points


def positive(text: str) -> float:
    if not float(text) > 0:
        raise ValueError(text)
    return float(text)


def counts(text: str) -> list[int]:
    return [int(positive(count)) for count in text.split(",")]


def experts_us(args: argparse.Namespace, tokens: float) -> float:
    """On one device. Another layer takes as long as the timed one with as many rows an expert, times its weights."""
    layer, timed = args.layer or args.timed_layer, args.timed_layer
    tokens *= layer.top_k / layer.experts / (timed.top_k / timed.experts)
    scale = layer.experts * layer.width * layer.hidden / (timed.experts * timed.width * timed.hidden)
    segments = list(pairwise([(0.0, 0.0), *args.experts_us]))
    (x0, y0), (x1, y1) = next((segment for segment in segments if tokens <= segment[1][0]), segments[-1])
    return float(scale * (y0 + (y1 - y0) * (tokens - x0) / (x1 - x0)))


def least_link(args: argparse.Namespace, tokens: int, ranks: int, rival_us: float) -> str:
    layer = args.layer or args.timed_layer
    if ranks > layer.experts:
        return "-"
    sent = layer.bytes_sent(tokens, ranks)
    fixed_us = COPIES * args.copy_us + COMMANDS * args.launch_us + SWAPS * args.swap_us
    left_us = rival_us - experts_us(args, ranks * tokens) / ranks - fixed_us - 2 * sent / (1e3 * args.bus)
    if left_us <= 0:
        return "never"
    speed = sent / (1e3 * left_us)
    return f"{speed:.2g}" if speed < 10 else f"{speed:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    shape = "EXPERTS,TOP_K,WIDTH,HIDDEN"
    parser.add_argument("--timed-layer", type=Layer.parse, default="128,8,2048,768", metavar=shape, help="its shape")
    parser.add_argument(
        "--experts-us",
        type=times,
        default="8=47,32=88,128=101,512=171,4096=809",
        metavar="TOKENS=US,...",
        help="its products on one device, as from nibble bench --kernels --filter experts_",
    )
    parser.add_argument("--layer", type=Layer.parse, metavar=shape, help="another shape to scale those times to")
    parser.add_argument("--bus", type=positive, default=55, help="GB/s between the device and pinned memory")
    parser.add_argument("--copy-us", type=positive, default=12, help="a small copy across that bus")
    parser.add_argument("--launch-us", type=positive, default=4, help="a command on the device")
    parser.add_argument("--swap-us", type=positive, default=5, help="a small MPI_Alltoall")
    parser.add_argument("--tokens", type=counts, default="8,32,128,512", help="of each rank in a step")
    args = parser.parse_args()

    print(f"| against | tokens a rank | {RANKS[0]} ranks | {' | '.join(map(str, RANKS[1:]))} |")
    print("| --- |" + " ---: |" * (len(RANKS) + 1))
    for rival, takes_all_tokens in ("one device", True), ("a whole model on each", False):
        for tokens in args.tokens:
            cells = [
                least_link(args, tokens, n, experts_us(args, tokens * (n if takes_all_tokens else 1))) for n in RANKS
            ]
            print(f"| {rival if tokens == args.tokens[0] else ''} | {tokens} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
