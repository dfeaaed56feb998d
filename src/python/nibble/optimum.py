"""optimum-intel's model classes, with every inference on Nibble.

model = nibble.optimum.from_pretrained(OVModelForCausalLM, folder, device="GPU")
"""

import os
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from nibble import CompiledModel, Core, Error, Outputs, VariableState

__all__ = ["from_pretrained"]

Model = TypeVar("Model")


@dataclass(frozen=True)
class _Tensor:
    data: NDArray[Any]


class _State:
    """Its value leaves the device only when it is asked for."""

    def __init__(self, state: VariableState) -> None:
        self._state, self.name, self.reset = state, state.name, state.reset

    @property
    def state(self) -> _Tensor:
        return _Tensor(self._state.state)


class _Request:
    """What optimum-intel uses of OpenVINO's CompiledModel and InferRequest, either of which it keeps as `request`."""

    def __init__(self, model: CompiledModel) -> None:
        self._model, self._request = model, model.create_infer_request()
        self.wait, self.reset_state = self._request.wait, self._request.reset_state
        self.get_selection, self.get_profiling_info = self._request.get_selection, self._request.get_profiling_info

    def create_infer_request(self) -> "_Request":
        return _Request(self._model)

    def __call__(self, inputs: object, share_inputs: bool = False, share_outputs: bool = False) -> Outputs:
        return self._request.infer(self._arrays(inputs))

    infer = __call__

    def start_async(self, inputs: object, share_inputs: bool = False) -> None:
        self._request.start_async(self._arrays(inputs))

    def get_tensor(self, name: str) -> _Tensor:
        return _Tensor(self._request.get_tensor(name))

    def query_state(self) -> list[_State]:
        return [_State(state) for state in self._request.query_state()]

    def _arrays(self, inputs: object) -> dict[Any, NDArray[Any]]:
        if not isinstance(inputs, Mapping):
            inputs = dict(enumerate(inputs if isinstance(inputs, list | tuple) else [inputs]))
        return {key: self._array(key, value) for key, value in inputs.items()}

    def _array(self, key: str | int, value: Any) -> NDArray[Any]:  # noqa: ANN401
        """OpenVINO takes its own tensors and PyTorch's, and casts any type to the input's."""
        import openvino
        import torch

        if value is None:
            raise Error(f"the model's input {key!r} was not given")
        if isinstance(value, torch.Tensor):
            value = value.detach().to("cpu", torch.float32 if value.dtype == torch.bfloat16 else value.dtype)
        array = np.asarray(value.data if isinstance(value, openvino.Tensor) else value)
        wanted = self._model.input(key).element_type
        if wanted == "boolean":
            return array.astype(bool)
        if "f" in wanted:
            return array.astype(np.float32) if array.dtype.kind == "b" else array
        return array.astype(np.int64) if array.dtype.kind == "f" else array


def _compile(model: object, device: str, options: Mapping[str, object]) -> _Request:
    """The library may have reshaped or compressed its graph since it read it, so that goes through files again."""
    import openvino

    with tempfile.TemporaryDirectory(prefix="nibble-") as folder:
        path = Path(folder, "model.xml")
        openvino.save_model(model, path, compress_to_fp16=False)
        return _Request(Core().compile_model(path, device, options))


def _with_parts(holder: Any) -> Iterator[Any]:  # noqa: ANN401
    yield holder
    for part in holder.components.values():
        yield from _with_parts(part)


def _redirect(holder: Any, options: Mapping[str, object]) -> None:  # noqa: ANN401
    """Replaces the method through which this object compiles, so that it stays on Nibble when it does so again."""

    def compile_part() -> None:
        if holder.request is None:
            holder.request = _compile(holder.model, holder._device, options)

    if hasattr(holder, "_compile_model"):
        holder._compile_model = lambda model, device, *_: _compile(model, device, options)
    else:
        holder.compile = compile_part


def from_pretrained(
    model_class: type[Model],
    model_id: str | os.PathLike[str],
    device: str = "",
    *,
    model_kwargs: Mapping[str, Any] | None = None,
    **options: object,
) -> Model:
    """Loads an export as `model_class`, such as OVModelForCausalLM.

    `device` and `options` are those of `Core.compile_model`, and `model_kwargs` go to the class's own from_pretrained.
    """
    arguments = dict(model_kwargs or {})
    if refused := arguments.keys() & {"compile_only", "device", "ov_config", "quantization_config"}:
        raise Error(f"model_kwargs cannot have {min(refused)}, which is for inference by OpenVINO")
    if not hasattr(model_class, "_compile_model"):
        raise Error(f"{model_class!r} is not one of optimum-intel's OVModel classes")
    device = Core().get_device_info(device).id
    compiles = arguments.pop("compile", True)
    # Without the hint, an export without state would exchange its KV cache in the type that OpenVINO's CPU prefers.
    arguments |= {"compile": False, "ov_config": {"INFERENCE_PRECISION_HINT": "f32"}}
    model = model_class.from_pretrained(model_id, **arguments)  # type: ignore[attr-defined]
    for holder in _with_parts(model):
        _redirect(holder, options)
    model.to(device)
    if compiles:
        model.compile()
    return model  # type: ignore[no-any-return]
