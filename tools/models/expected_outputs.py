"""Records what OpenVINO's CPU plugin computes for exported models of any kind, at several batch sizes and lengths.

    python expected_outputs.py MODEL_DIR ...

For each NAME.xml the folder gets cases/NAME/CASE/STEP/, with inputs/ and expected/ holding a numbered .npy for each
input and output. A case starts from a fresh state, and a stateful model's has several steps.
"""

import shutil
import sys
from pathlib import Path

import no_telemetry  # noqa: F401
import numpy as np
import openvino as ov

EXACT = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0", "KV_CACHE_PRECISION": "f32"}
BATCHES_AND_LENGTHS = [(1, 7), (3, 33)]
ENCODER_LENGTH = 11
IMAGE_SIDE = 224


def save_step(request: ov.InferRequest, inputs: list[np.ndarray], folder: Path) -> None:
    outputs = list(request.infer(inputs).values())
    for kind, arrays in ("inputs", inputs), ("expected", outputs):
        (folder / kind).mkdir(parents=True)
        for number, array in enumerate(arrays):
            np.save(folder / kind / f"{number}.npy", array)


def make_input(port: ov.Output, batch: int, length: int, past: int) -> np.ndarray:
    """Seeded by the name, so that the encoder's side stays the same through a decoder's steps."""
    name = port.get_any_name()
    of_encoder = name.startswith("encoder")
    random = np.random.default_rng([*name.encode(), 0 if of_encoder else past])
    free = [batch, 3, IMAGE_SIDE, IMAGE_SIDE] if name == "pixel_values" else [batch, length, 0]
    if of_encoder or "mask" in name:
        free[1] = ENCODER_LENGTH if of_encoder else past + length
    shape = [size.get_length() if size.is_static else free[axis] for axis, size in enumerate(port.partial_shape)]
    values: np.ndarray
    if "mask" in name:
        values = np.ones(shape)
        values[1:, 2] = 0
    elif name == "beam_idx":
        values = np.arange(batch)
    elif name in ("position_ids", "cache_position"):
        values = np.broadcast_to(np.arange(past, past + length), shape)
    elif port.element_type.is_integral():
        values = random.integers(0, 2 if name == "token_type_ids" else 1000, shape)
    else:
        values = random.standard_normal(shape)
    return values.astype(port.element_type.to_dtype())


def record(path: Path, folder: Path) -> None:
    model = ov.Core().compile_model(path, "CPU", EXACT)
    for case, (batch, length) in enumerate(BATCHES_AND_LENGTHS):
        request = model.create_infer_request()
        steps = [(length, 0), (1, length), (1, length + 1)] if request.query_state() else [(length, 0)]
        for step, (count, past) in enumerate(steps):
            inputs = [make_input(port, batch, count, past) for port in model.inputs]
            save_step(request, inputs, folder / str(case) / str(step))


if __name__ == "__main__":
    for model_dir in map(Path, sys.argv[1:]):
        shutil.rmtree(model_dir / "unfinished", ignore_errors=True)
        for xml in model_dir.glob("*.xml"):
            record(xml, model_dir / "unfinished" / xml.stem)
        (model_dir / "unfinished").rename(model_dir / "cases")
