"""Times ResNet-50, ViT-B/16 and BERT-base in Nibble and in PyTorch on the same NVIDIA GPU, and checks Nibble's results.

    python torch_models.py build/bin/nibble [--models resnet-50,bert-base] [--keep FOLDER] [--json FILE]

The models are Transformers' own, with seeded random weights, so nothing is downloaded. PyTorch runs them in f16 in a
replayed CUDA graph, with images channels last, attention fused and without a mask, and its tensors on the GPU. Nibble's
time includes copying the inputs from and the outputs to ordinary host memory. Both errors are against PyTorch in f32,
on a batch with padding. The exit status is 1 if Nibble's is too large.
"""

import argparse
import copy
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as hf
from ir_writer import IrWriter, Port
from torch.nn import Module
from torch_exports import write_bert, write_resnet, write_vit
from torch_kernels import graph_us

ALLOWED_ERROR = 3e-3
IMAGES = [(1, 3, 224, 224), (32, 3, 224, 224)]

Inputs = dict[str, torch.Tensor]


@dataclass
class Architecture:
    build: Callable[[], Module]
    write: Callable[[IrWriter, Module], Port]
    shapes: list[tuple[int, ...]]


ARCHITECTURES = {
    "resnet-50": Architecture(
        lambda: hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000)), write_resnet, [*IMAGES]
    ),
    "vit-b16": Architecture(lambda: hf.ViTForImageClassification(hf.ViTConfig(num_labels=1000)), write_vit, [*IMAGES]),
    "bert-base": Architecture(
        lambda: hf.BertModel(hf.BertConfig(), add_pooling_layer=False), write_bert, [(1, 128), (32, 384)]
    ),
}


@dataclass
class Case:
    name: str
    model: Module
    folder: Path
    shape: tuple[int, ...]
    inputs: Inputs
    nibble_output: Future[np.ndarray]


def random_model(architecture: Architecture) -> Module:
    """In f32, with weights that f16 holds exactly."""
    torch.manual_seed(0)
    model = architecture.build().eval()
    for module in model.modules():
        # At 1, the sums of sixteen residual blocks would leave f16's range.
        if isinstance(module, torch.nn.BatchNorm2d):
            module.weight.fill_(0.75)
    # Biases start at 0 and norm weights at 1, which would hide a kernel that ignores them.
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model.half().float()


def random_inputs(model: Module, shape: tuple[int, ...]) -> Inputs:
    if len(shape) == 4:
        return {"pixel_values": torch.randn(shape).half().float()}
    lengths = torch.randint(shape[1] // 2, shape[1], (shape[0], 1))
    return {
        "input_ids": torch.randint(model.config.vocab_size, shape),
        "attention_mask": (torch.arange(shape[1]) < lengths).long(),
        "token_type_ids": torch.randint(2, shape),
    }


def call(command: list[str]) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def run_nibble(nibble: str, folder: Path, inputs: dict[str, np.ndarray]) -> np.ndarray:
    with tempfile.TemporaryDirectory() as scratch:
        command = [nibble, "run", str(folder), "--output-dir", scratch]
        for name, array in inputs.items():
            np.save(Path(scratch, f"{name}.npy"), array)
            command += ["--input", f"{name}={scratch}/{name}.npy"]
        call(command)
        output: np.ndarray = np.load(next(Path(scratch).glob("*/*.npy")))
        return output


def start_cases(name: str, nibble: str, folder: Path, pool: ThreadPoolExecutor) -> list[Case]:
    """Nibble builds its kernels and computes its results in the background."""
    architecture = ARCHITECTURES[name]
    model, ir = random_model(architecture), IrWriter()
    ir.save(architecture.write(ir, model), folder)
    cases = []
    for shape in architecture.shapes:
        inputs = random_inputs(model, shape)
        arrays = {key: tensor.cpu().numpy() for key, tensor in inputs.items()}
        cases.append(Case(name, model, folder, shape, inputs, pool.submit(run_nibble, nibble, folder, arrays)))
    return cases


def in_f16(case: Case) -> tuple[Module, Inputs]:
    inputs = {
        name: tensor.to(torch.half, memory_format=torch.channels_last) if tensor.is_floating_point() else tensor
        for name, tensor in case.inputs.items()
    }
    return copy.deepcopy(case.model).to(torch.half, memory_format=torch.channels_last), inputs


def errors(case: Case) -> dict[str, float]:
    model, inputs = in_f16(case)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = case.model(**case.inputs)[0]
    results = {"torch_error": model(**inputs)[0].float(), "nibble_error": torch.tensor(case.nibble_output.result())}
    return {name: float((result - expected).norm() / expected.norm()) for name, result in results.items()}


def unmasked_attention(
    _module: Module, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_args: object, **_options: object
) -> tuple[torch.Tensor, None]:
    """While a graph is captured, Transformers' own makes up a mask, which sends PyTorch to unfused f32 kernels."""
    return torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).contiguous(), None


def times(case: Case, nibble: str) -> dict[str, float]:
    model, inputs = in_f16(case)
    inputs.pop("attention_mask", None)
    model.config._attn_implementation = "unmasked"
    torch_ms = graph_us([partial(model, **inputs)]) / 1e3
    report = json.loads(
        call(
            [
                nibble,
                "bench",
                str(case.folder),
                "--shape",
                str(list(case.shape)).replace(" ", ""),
                "--time",
                "0.3",
                "--json",
            ]
        )
    )
    nibble_ms = report["latency"]["median_ms"]
    return {"nibble_ms": nibble_ms, "torch_ms": torch_ms, "speed_ratio": torch_ms / nibble_ms}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("nibble", help="the nibble program")
    parser.add_argument("--models", default=",".join(ARCHITECTURES), help="default: %(default)s")
    parser.add_argument("--keep", type=Path, help="leave the models' IR in this folder")
    parser.add_argument("--json", type=Path, help="also write the results here")
    args = parser.parse_args()
    names = args.models.split(",")
    if unknown := set(names) - set(ARCHITECTURES):
        parser.error(f"there is no model {unknown.pop()}; the models are {', '.join(ARCHITECTURES)}")

    hf.AttentionInterface.register("unmasked", unmasked_attention)
    torch.set_default_device("cuda")
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        root = args.keep or Path(scratch)
        cases = [case for name in names for case in start_cases(name, args.nibble, root / name, pool)]
        rows: list[dict[str, Any]] = [{"model": case.name, "shape": case.shape, **errors(case)} for case in cases]
        # Only now is the GPU free of Nibble's runs.
        for case, row in zip(cases, rows, strict=True):
            row.update(times(case, args.nibble))

    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, Transformers {hf.__version__}\n")
    print("| model | input | Nibble, ms | PyTorch, ms | speed ratio | Nibble's error | PyTorch's error |")
    print("| --- | --- | ---: | ---: | ---: | ---: | ---: |")
    figures = "{nibble_ms:.2f} | {torch_ms:.2f} | {speed_ratio:.2f} | {nibble_error:.1e} | {torch_error:.1e}"
    for row in rows:
        print(f"| {row['model']} | {' x '.join(map(str, row['shape']))} | {figures.format(**row)} |")
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1))
    if not all(row["nibble_error"] <= ALLOWED_ERROR for row in rows):
        sys.exit(f"Nibble's error is above {ALLOWED_ERROR}")


if __name__ == "__main__":
    main()
