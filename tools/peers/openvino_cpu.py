"""Times Nibble on a CPU OpenCL device and OpenVINO's CPU plugin on the same cores, in one run.

    python openvino_cpu.py build/bin/nibble [--device CPU] [--exports FOLDER]

It times Qwen2-7B's one-row int4 products, with weights that miss the caches. With the folder of tools/get-exports
it also times SmolLM2's decoding and prefill, MiniLM and ResNet-18. For the products and SmolLM2 OpenVINO has its
defaults, which may narrow activations to bf16 or int8; for the rest it is held to f32. Nibble rounds a prefill's
activations to 16 bits, and computes the rest in f32.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[1] / "models"))

import no_telemetry  # noqa: F401
import numpy as np
import openvino as ov
import openvino.opset13 as ops
from layers import LAYERS

COLD_BYTES = 300e6
CONTEXT = 64
TOKENS = 64
PREFILL = 512
F32 = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
RANDOM = np.random.default_rng(0)


def nibble_bench(args: argparse.Namespace, *options: str) -> dict[str, Any]:
    command = [args.nibble, "bench", "--json", "--device", args.device, *options]
    return dict(json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout))


def median_seconds(run: Callable[[], object]) -> float:
    times = []
    for _ in range(15):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def show(name: str, own_ms: float, peer_ms: float) -> None:
    print(f"{name}: {own_ms:.2f} ms, OpenVINO {peer_ms:.2f} ms, {peer_ms / own_ms:.2f}x", flush=True)


def random_u4(shape: list[int]) -> ov.Node:
    tensor = ov.Tensor(ov.Type.u4, shape)
    tensor.data.view(np.uint8)[:] = RANDOM.integers(0, 256, tensor.byte_size, np.uint8)
    return ops.convert(ov.op.Constant(tensor), "f16")


def product_us(n: int, k: int) -> float:
    table = [n, k // 128, 1]
    inputs, outputs = [], []
    for _ in range(int(COLD_BYTES / (n * k / 2)) + 1):
        centred = ops.subtract(random_u4([n, k // 128, 128]), random_u4(table))
        scaled = ops.multiply(centred, ops.constant(RANDOM.uniform(0.001, 0.003, table).astype(np.float16)))
        inputs.append(ops.parameter([1, k], np.float32))
        outputs.append(ops.matmul(inputs[-1], ops.convert(ops.reshape(scaled, [n, k], False), "f32"), False, True))
    request = ov.Core().compile_model(ov.Model(outputs, inputs), "CPU").create_infer_request()
    request.infer([RANDOM.uniform(-1, 1, (1, k)).astype(np.float32) for _ in inputs])
    return 1e6 * median_seconds(partial(request.infer, share_outputs=True)) / len(outputs)


def open_request(model: str, settings: dict[str, str]) -> ov.InferRequest:
    return ov.Core().compile_model(f"{model}/openvino_model.xml", "CPU", settings).create_infer_request()


def next_token(request: ov.InferRequest, tokens: np.ndarray, past: int) -> np.ndarray:
    end = past + tokens.shape[1]
    inputs = {"input_ids": tokens, "attention_mask": np.ones((1, end), np.int64)}
    inputs |= {"position_ids": np.arange(past, end)[None], "beam_idx": np.zeros(1, np.int32)}
    return np.array(request.infer(inputs, share_outputs=True)[0][:, -1:].argmax(-1))


def tokens_per_second(model: str) -> float:
    request = open_request(model, {})
    tokens, past, times = RANDOM.integers(0, 1000, (1, CONTEXT)), 0, []
    for _ in range(TOKENS):
        start = time.perf_counter()
        tokens, past = next_token(request, tokens, past), past + tokens.shape[1]
        times.append(time.perf_counter() - start)
    return 1 / statistics.median(times)


def prefill_ms(model: str) -> float:
    """Of the last position's logits only, as when generating: the head's input is cut, as OpenVINO GenAI does it."""
    graph = ov.Core().read_model(f"{model}/openvino_model.xml")
    head = graph.get_results()[0].input_value(0).get_node()
    head.input(0).replace_source_output(ops.slice(head.input_value(0), [-1], [PREFILL], [1], [1]).output(0))
    graph.validate_nodes_and_infer_types()
    request = ov.Core().compile_model(graph, "CPU").create_infer_request()

    def prefill() -> None:
        request.reset_state()
        next_token(request, RANDOM.integers(0, 1000, (1, PREFILL)), 0)

    return 1e3 * median_seconds(prefill)


def inference_ms(model: str, shape: list[int]) -> float:
    request = open_request(model, F32)
    request.infer([np.ones(shape, port.element_type.to_dtype()) for port in request.model_inputs])
    return 1e3 * median_seconds(partial(request.infer, share_outputs=True))


def compare_models(args: argparse.Namespace) -> None:
    model = f"{args.exports}/smollm2"
    short, long = nibble_bench(args, model, "--context", f"{CONTEXT},{PREFILL}", "--max-new-tokens", str(TOKENS))[
        "tokens"
    ]
    show("a token", 1e3 / short["decode_tokens_per_s"], 1e3 / tokens_per_second(model))
    show("prefill", long["time_to_first_token_ms"], prefill_ms(model))
    for name, shape in ("minilm", [1, 16]), ("minilm", [1, 128]), ("minilm", [8, 128]), ("resnet18", [1, 3, 224, 224]):
        model = f"{args.exports}/{name}-fp16"
        own = nibble_bench(args, model, "--precision", "f32", "-shape", str(shape).replace(" ", ""))
        show(f"{name} {shape}", own["latency"]["median_ms"], inference_ms(model, shape))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("nibble")
    parser.add_argument("--device", default="CPU")
    parser.add_argument("--exports")
    args = parser.parse_args()
    report = nibble_bench(args, "--kernels", "--filter", "gemv/")
    print(f"{report['device']}: read ceiling {report['read_ceiling_GB/s']:.0f} GB/s; OpenVINO {ov.get_version()}")
    for row in report["kernels"]:
        if row["name"] in LAYERS:
            show(row["name"], row["us"] / 1e3, product_us(*LAYERS[row["name"]]) / 1e3)
    if args.exports:
        compare_models(args)


if __name__ == "__main__":
    main()
