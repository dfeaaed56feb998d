"""Writes one small model for each operation and each kind of its attributes, with what OpenVINO's CPU plugin gives.

    python operation_cases.py OUT_DIR

A family is one folder of models, laid out as expected_outputs.py does it. Every other model has dynamic shapes.
"""

import itertools
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import loop_cases
import no_telemetry  # noqa: F401
import numpy as np
import openvino as ov
import openvino.opset16 as ops
from expected_outputs import EXACT, save_step
from openvino.utils.node_factory import NodeFactory

RANDOM = np.random.default_rng(0)

# The layer's type, perhaps with @ and its opset, or a function that makes it; its inputs, of which arrays are
# parameters and the others constants; and its attributes.
Case = tuple[str | Callable[..., ov.Node], list[Any], dict[str, Any]]


def data(*shape: int) -> np.ndarray:
    return RANDOM.standard_normal(shape).astype(np.float32)


def indices(low: int, high: int, *shape: int) -> np.ndarray:
    return RANDOM.integers(low, high, shape).astype(np.int32)


def fixed(*shape: int) -> list[Any]:
    return list(np.abs(data(*shape)).tolist())


def sliding(axes: int, stride: int, dilation: int, before: int, after: int, pad: str = "explicit") -> dict[str, Any]:
    lists = {"strides": stride, "dilations": dilation, "pads_begin": before, "pads_end": after}
    return {name: [value] * axes for name, value in lists.items()} | {"auto_pad": pad}


def convolution() -> Iterator[Case]:
    for pad in "explicit", "valid", "same_upper", "same_lower":
        yield "Convolution", [data(2, 3, 8, 9), fixed(9, 3, 3, 2)], sliding(2, 2, 1, 1, 0, pad)
        yield "ConvolutionBackpropData", [data(2, 3, 5), fixed(3, 4, 3)], sliding(1, 2, 1, 1, 0, pad)
        yield "ConvolutionBackpropData", [data(1, 3, 5), fixed(3, 4, 4), [9]], sliding(1, 2, 1, 1, 0, pad)
    yield "Convolution", [data(1, 2, 7, 6, 8), data(3, 2, 2, 3, 2)], sliding(3, 1, 2, 2, 1)
    yield "Convolution", [data(1, 2, 9), fixed(3, 2, 1)], sliding(1, 1, 1, 2, 3)
    yield "GroupConvolution", [data(2, 6, 7, 7), fixed(6, 1, 1, 3, 3)], sliding(2, 1, 1, 1, 1)
    yield "GroupConvolution", [data(1, 6, 11), fixed(2, 5, 3, 3)], sliding(1, 3, 2, 0, 1)
    extra = {"output_padding": [1, 0]}
    yield "GroupConvolutionBackpropData", [data(2, 4, 4, 5), fixed(2, 2, 3, 3, 2)], sliding(2, 2, 2, 1, 1) | extra


def pooling() -> Iterator[Case]:
    for rounding, exclude in itertools.product(("floor", "ceil", "ceil_torch"), (True, False)):
        window = {"kernel": [3, 2], "rounding_type": rounding}
        yield "AvgPool", [data(2, 3, 8, 6)], sliding(2, 2, 1, 1, 1) | window | {"exclude-pad": exclude}
        yield "MaxPool", [data(2, 3, 8, 6)], sliding(2, 2, 2 - exclude, 1, 1) | window | {"axis": 2 * exclude}
    for pad in "valid", "same_upper", "same_lower":
        yield "MaxPool@1", [data(1, 2, 5, 6, 7)], sliding(3, 2, 1, 0, 0, pad) | {"kernel": [2, 3, 2]}
        yield "AvgPool@1", [data(1, 2, 9)], sliding(1, 2, 1, 0, 0, pad) | {"kernel": [4], "exclude-pad": False}
    yield "AdaptiveAvgPool", [data(2, 3, 7, 10), [3, 4]], {}
    yield "AdaptiveMaxPool", [data(2, 3, 7, 3), [3, 5]], {"index_element_type": "i32"}


def normalisation() -> Iterator[Case]:
    for axes, mode, scales in ([-1], "inside", 1), ([3, 2], "inside", 1), ([1], "outside", 1), ([0, 2], "inside", 0):
        attributes = {"eps": 0.1, "eps_mode": f"{mode}_sqrt", "normalize_variance": bool(scales)}
        yield "MVN", [data(2, 3, 4, 21), axes], attributes
    for across in True, False:
        yield "MVN@2", [data(2, 3, 4, 5)], {"eps": 1e-9, "across_channels": across, "normalize_variance": True}
    yield "BatchNormInference", [data(2, 3, 5), *(fixed(3) for _ in range(4))], {"epsilon": 0.01}
    yield "GroupNormalization", [data(2, 6, 3, 5), fixed(6), fixed(6)], {"num_groups": 3, "epsilon": 0.01}
    for mode in "add", "max":
        yield "NormalizeL2", [data(2, 3, 5), [1]], {"eps": 2.0, "eps_mode": mode}
    yield "GRN@1", [data(2, 3, 4, 5)], {"bias": 0.5}
    for axes in [1], [2, 3]:  # The plugin drops the fraction of the bias.
        yield "LRN", [data(2, 7, 4, 5), axes], {"alpha": 0.9, "beta": 0.75, "bias": 2.0, "size": 3}
    yield "LogSoftmax", [30 * data(2, 7, 4)], {"axis": -2}


def movement() -> Iterator[Case]:
    for mode in "edge", "reflect", "symmetric":
        yield "Pad", [data(3, 4, 5), [0, 2, -1], [1, 3, 2]], {"pad_mode": mode}
    yield "Pad", [data(3, 4), [1, -2], [-1, 3], 7.0], {"pad_mode": "constant"}
    yield "Roll", [data(3, 4, 5), [1, -7, 2], [0, -1, 0]], {}
    yield "Reverse@1", [data(3, 4, 5), [0, 2]], {"mode": "index"}
    yield "ReverseSequence", [data(5, 3, 2), indices(1, 6, 3)], {"batch_axis": 1, "seq_axis": 0}
    yield "SliceScatter", [data(4, 7), data(4, 3), [5], [0], [-2], [1]], {}
    for mode in "blocks_first", "depth_first":
        yield "DepthToSpace", [data(2, 12, 3, 2)], {"mode": mode, "block_size": 2}
        yield "SpaceToDepth", [data(2, 2, 6, 3, 3)], {"mode": mode, "block_size": 3}
    yield "SpaceToBatch", [data(2, 3, 5, 4), [1, 1, 3, 2], [0, 0, 1, 0], [0, 0, 0, 2]], {}
    yield "BatchToSpace", [data(12, 3, 2, 3), [1, 1, 3, 2], [0, 0, 1, 0], [0, 0, 0, 2]], {}
    yield "ShuffleChannels", [data(2, 6, 3)], {"axis": 1, "group": 3}
    for pad in "valid", "same_lower":
        window = {"sizes": [2, 3], "strides": [2, 1], "rates": [1, 2], "auto_pad": pad}
        yield "ExtractImagePatches", [data(2, 3, 7, 8)], window


def indexing() -> Iterator[Case]:
    yield "GatherElements", [data(3, 4, 5), indices(0, 4, 3, 7, 5)], {"axis": -2}
    for version, shared in ("", 0), ("", 1), ("@5", 2):
        yield f"GatherND{version}", [data(2, 3, 4, 5, 2), indices(0, 2, 2, 3, 6, 2)], {"batch_dims": shared}
    for reduction, keeps in ("mean", True), ("mean", False), ("prod", False), ("max", False):
        attributes = {"reduction": reduction, "use_init_val": keeps}
        yield "ScatterElementsUpdate", [data(3, 6), indices(0, 6, 3, 4), data(3, 4), 1], attributes
    yield "OneHot@1", [indices(-1, 6, 2, 3), 5, 2.0, -1.0], {"axis": 1}
    yield "OneHot", [indices(-4, 4, 7), 4, 1, 0], {"axis": -1, "negative_indices_mode": "normalize"}
    yield "NonZero", [indices(0, 2, 3, 4)], {"output_type": "i32"}
    yield "Eye", [3, 4, -1, [2]], {"output_type": "f32"}
    for ordered in True, False:
        yield "Unique", [indices(-3, 4, 3, 5)], {"sorted": ordered, "index_element_type": "i32"}
        yield "Unique", [indices(0, 2, 9, 2), 0], {"sorted": ordered}
    yield "GatherTree", [indices(0, 9, 5, 2, 3), indices(0, 3, 5, 2, 3), indices(3, 6, 2), indices(7, 8)], {}
    for right in True, False:
        yield "Bucketize", [indices(0, 9, 3, 4), [1, 4, 4, 7]], {"with_right_bound": right, "output_type": "i32"}
        yield "SearchSorted", [np.sort(indices(0, 9, 2, 5)), indices(0, 9, 2, 4)], {"right_mode": right}
        yield "CumSum", [data(3, 5, 2), -2], {"exclusive": right, "reverse": not right}


def elementwise() -> Iterator[Case]:
    yield "Elu", [data(9)], {"alpha": 0.7}
    yield "Selu", [data(9), [1.6], [1.05]], {}
    yield "HardSigmoid", [3 * data(9), 0.2, 0.5], {}
    yield "PRelu", [data(2, 3, 3), fixed(3)], {}
    yield "PRelu", [data(2, 3, 4), fixed(4)], {}
    yield "IsInf", [np.array([np.inf, -np.inf, 1, np.nan], np.float32)], {"detect_negative": False}
    yield "FakeQuantize", [data(2, 3, 9), [[-1.0], [-0.5], [0.0]], 1.2, -2.0, 3.0], {"levels": 16}
    yield "ErfInv@17", [np.linspace(-0.9, 0.9, 19, dtype=np.float32)], {}  # The plugin is off by 1e-2 further out.
    yield "Xor@1", [data(9) > 0, data(2, 1) > 0], {}
    yield "ConvertLike", [9 * data(5), indices(0, 1, 1)], {}
    equations: dict[str, list[tuple[int, ...]]] = {
        "bhqd,bhkd->bhqk": [(2, 3, 4, 5), (2, 3, 6, 5)],
        "ibnd,jnd->bnij": [(2, 3, 4, 5), (6, 4, 5)],
        "...ij,jk,k": [(2, 3, 4, 5), (5, 2), (2,)],
        "iij->j": [(3, 3, 4)],
        "i,j->ji": [(3,), (4,)],
    }
    for equation, shapes in equations.items():
        yield "Einsum", [data(*shape) for shape in shapes], {"equation": equation}


def resampling() -> Iterator[Case]:
    def case(mode: str, target: list[Any], **more: object) -> Case:
        by = "scales" if isinstance(target[0], float) else "sizes"
        return "Interpolate", [data(1, 2, 6, 9), target, [2, 3]], {"mode": mode, "shape_calculation_mode": by} | more

    for rounding in "round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "simple":
        yield case("nearest", [12, 4], nearest_mode=rounding, coordinate_transformation_mode="asymmetric")
    for rule in "half_pixel", "pytorch_half_pixel", "asymmetric", "tf_half_pixel_for_nn", "align_corners":
        yield case("linear_onnx", [1, 20], coordinate_transformation_mode=rule)
        yield case("cubic", [1.5, 0.7], coordinate_transformation_mode=rule, cube_coeff=-0.6)
    yield case("linear", [13, 4])
    yield case("linear_onnx", [2.0, 2.0], pads_begin=[0, 0, 1, 0], pads_end=[0, 0, 0, 2])
    for mode in "bilinear_pillow", "bicubic_pillow":
        yield case(mode, [13, 4], cube_coeff=-0.5)
    yield "Interpolate@4", [data(1, 2, 5), [1, 2, 10], [1.0, 1.0, 2.0]], case("nearest", [1.0])[2]


def sampling() -> Iterator[Case]:
    modes = ("bilinear", "bicubic", "nearest"), ("zeros", "border", "reflection"), (True, False)
    for mode, padding, corners in itertools.product(*modes):
        attributes = {"mode": mode, "padding_mode": padding, "align_corners": corners}
        yield "GridSample", [data(2, 3, 5, 7), 1.5 * data(2, 4, 6, 2)], attributes
    for pads in True, False:
        groups = {"group": 2, "deformable_group": 3, "bilinear_interpolation_pad": pads}
        inputs = [data(2, 6, 7, 8), data(2, 36, 4, 5), fixed(4, 3, 3, 2), data(2, 18, 4, 5)]
        yield "DeformableConvolution", inputs, sliding(2, 2, 1, 1, 1) | groups
    inputs = [data(1, 2, 6, 5), data(1, 18, 6, 5), data(3, 2, 3, 3)]
    yield "DeformableConvolution@1", inputs, sliding(2, 1, 2, 0, 0, "same_upper") | {"group": 1, "deformable_group": 1}


def recurrent() -> Iterator[Case]:
    def weights(*shape: int) -> list[Any]:
        return list((data(*shape) / 2).tolist())

    lengths = np.array([6, 2, 4], np.int32)
    for kind, gates, more in ("RNN", 1, {}), ("GRU", 3, {}), ("GRU", 3, {"linear_before_reset": True}), ("LSTM", 4, {}):
        rows, biases = 5 * gates, 5 * (gates + len(more))
        states = range(2 if kind == "LSTM" else 1)
        attributes = {"hidden_size": 5, "activations": ["sigmoid", "tanh", "tanh"][-1 if kind == "RNN" else 0 :]} | more
        inputs = [data(3, 4), *(data(3, 5) for _ in states), weights(rows, 4), weights(rows, 5), weights(biases)]
        yield f"{kind}Cell", inputs, attributes
        yield f"{kind}Cell", inputs, attributes | {"clip": 0.7, "activations": ["tanh", "relu", "sigmoid"]}
        for direction, ways in ("forward", 1), ("reverse", 1), ("bidirectional", 2):
            matrices = [weights(ways, rows, 4), weights(ways, rows, 5), weights(ways, biases)]
            inputs = [data(3, 6, 4), *(data(3, ways, 5) for _ in states), lengths, *matrices]
            yield f"{kind}Sequence", inputs, attributes | {"direction": direction}


def loops() -> Iterator[Case]:
    for _ in "static", "dynamic":
        yield loop_cases.scan, [data(3, 8, 5), data(3, 2, 5), data(5, 5)], {}
        yield loop_cases.until_large, [indices(3, 4), data(1, 3)], {}
        yield loop_cases.until_large, [indices(-1, 0), data(1, 3)], {}
        yield loop_cases.growing, [indices(4, 5), data(1, 3)], {}
        yield loop_cases.nested, [indices(2, 3), data(1, 3) / 9], {}


def write(case: Case, dynamic: bool, path: Path) -> None:
    layer, given, attributes = case
    arrays = [entry for entry in given if isinstance(entry, np.ndarray)]
    inputs = []
    for entry in given:
        array = np.array(entry)
        if isinstance(entry, np.ndarray):
            inputs.append(ops.parameter(array.shape, array.dtype))
        else:
            inputs.append(ops.constant(array.astype(np.float32) if array.dtype.kind == "f" else array))
    if isinstance(layer, str):
        name, _, version = layer.partition("@")
        node = NodeFactory(f"opset{version or 16}").create(name, inputs, attributes)
    else:
        node = layer(*inputs, **attributes)
    model = ov.Model(node.outputs(), [entry for entry in inputs if entry.get_type_name() == "Parameter"])
    request = ov.Core().compile_model(model, "CPU", EXACT).create_infer_request()
    save_step(request, arrays, path.parent / "cases" / path.stem / "0" / "0")
    if dynamic:
        model.reshape({number: [-1] * array.ndim for number, array in enumerate(arrays)})
    ov.save_model(model, path, compress_to_fp16=False)


if __name__ == "__main__":
    families = convolution, pooling, normalisation, movement, indexing, elementwise, resampling
    for family in *families, sampling, recurrent, loops:
        folder = Path(sys.argv[1], family.__name__)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        for number, one in enumerate(family()):
            write(one, number % 2 == 1, folder / f"{number}-{getattr(one[0], '__name__', one[0])}.xml")
