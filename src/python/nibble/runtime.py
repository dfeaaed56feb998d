"""Core, CompiledModel and InferRequest in OpenVINO's shape, with NumPy arrays in and out."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nibble import _core
from nibble._core import Error, Port

Key = str | int | Port
Inputs = Mapping[Any, ArrayLike] | Sequence[ArrayLike] | NDArray[Any]


def _position(ports: list[Port], key: Key, what: str) -> int:
    name = key.any_name if isinstance(key, Port) else key
    for position, port in enumerate(ports):
        if name == position or name in port.names:
            return position
    raise Error(f"the model has no {what} {name!r}; it has {', '.join(port.any_name for port in ports) or 'none'}")


def _converts(array: NDArray[Any], element_type: str) -> bool:
    """Numbers become floats, and whole numbers any integer type that holds them."""
    if element_type == "boolean":
        return False
    if "f" in element_type:
        return array.dtype.kind in "fiu"
    if array.size == 0 or array.dtype.kind not in "biu":
        return array.size == 0
    limits = np.iinfo(f"{element_type[0]}{int(element_type[1:]) // 8}")
    return limits.min <= int(array.min()) and int(array.max()) <= limits.max


class Outputs(Mapping[Key, NDArray[Any]]):
    """An inference's results, by any of an output's names, its position or its port."""

    def __init__(self, ports: list[Port], arrays: list[NDArray[Any]]) -> None:
        self._ports, self._arrays = ports, arrays

    def __getitem__(self, key: Key) -> NDArray[Any]:
        try:
            return self._arrays[_position(self._ports, key, "output")]
        except Error as error:
            raise KeyError(str(error)) from None

    def __iter__(self) -> Iterator[str]:
        return (port.any_name for port in self._ports)

    def __len__(self) -> int:
        return len(self._ports)

    def __repr__(self) -> str:
        return repr(dict(self))

    def values(self) -> list[NDArray[Any]]:  # type: ignore[override]
        return list(self._arrays)


@dataclass
class _Callback:
    call: Callable[[], object] | None = None


def _finish_inference(running: deque[_Callback], succeeded: bool) -> None:
    call = running.popleft().call
    if succeeded and call is not None:
        call()


class InferRequest:
    """Runs a compiled model on a queue and a state of its own. Inputs are copied, and outputs are the caller's."""

    def __init__(self, model: _core.CompiledModel) -> None:
        self._request = model.create_infer_request()
        self._inputs, self._outputs = model.inputs, model.outputs
        self._lock = threading.RLock()
        # The garbage collector cannot see what the extension holds, and a callback may refer to its request. So the
        # extension reaches the callback only while an inference runs.
        self._callback = _Callback()
        self._running: deque[_Callback] = deque()
        self._request.set_callback(partial(_finish_inference, self._running))

    def set_tensor(self, key: Key, value: ArrayLike) -> None:
        position, array = _position(self._inputs, key, "input"), np.asarray(value)
        wanted = self._inputs[position].element_type
        self._request.set_input(position, array, wanted if _converts(array, wanted) else None)

    def get_tensor(self, key: str | Port) -> NDArray[Any]:
        return self._request.get_tensor(key if isinstance(key, str) else key.any_name)

    def get_output_tensor(self, index: int = 0) -> NDArray[Any]:
        return self._request.get_output(index)

    def _set(self, inputs: Inputs | None) -> None:
        if isinstance(inputs, np.ndarray | np.generic):
            inputs = [inputs]
        for key, value in inputs.items() if isinstance(inputs, Mapping) else enumerate(inputs or []):
            self.set_tensor(key, value)

    def infer(self, inputs: Inputs | None = None) -> Outputs:
        """`inputs` is a mapping, a list in the model's order, or one array. Those left out keep their last values."""
        with self._lock:
            self._set(inputs)
            self._request.infer()
            return self.results

    @property
    def results(self) -> Outputs:
        return Outputs(self._outputs, [self._request.get_output(index) for index in range(len(self._outputs))])

    def start_async(self, inputs: Inputs | None = None) -> None:
        with self._lock:
            self._set(inputs)
            self._running.append(self._callback)
            try:
                self._request.start_async()
            except Error:
                self._running.pop()
                raise

    def wait(self) -> None:
        """Raises what the inference or its callback raised."""
        while not self.wait_for(100):  # Between the waits, Python sees Ctrl-C.
            pass

    def wait_for(self, timeout: int) -> bool:
        """The same, or False after `timeout` milliseconds."""
        return self._request.wait_for(timeout)

    def set_callback(self, callback: Callable[[Any], object] | None, userdata: object = None) -> None:
        """`callback(userdata)` runs on the request's thread after each asynchronous inference that succeeds."""
        self._callback.call = None if callback is None else partial(callback, userdata)

    def cancel(self) -> None:
        self._request.cancel()

    def query_state(self) -> list[_core.VariableState]:
        return self._request.query_state()

    def reset_state(self) -> None:
        self._request.reset_state()

    def trim_state(self, tokens: int) -> None:
        self._request.trim_state(tokens)

    def get_profiling_info(self) -> list[_core.ProfilingInfo]:
        """The times are 0 unless the model was compiled with `profiling=True`."""
        return self._request.get_profiling_info()

    profiling_info = property(get_profiling_info)

    def get_selection(self) -> _core.Explanation:
        return self._request.get_selection()


class CompiledModel:
    """A model with its weights on a device. Calling it infers on one request that it keeps, state and all."""

    def __init__(self, model: _core.CompiledModel) -> None:
        self._model = model
        self._request = InferRequest(model)
        self.inputs, self.outputs, self.device = model.inputs, model.outputs, model.device

    def __call__(self, inputs: Inputs | None = None) -> Outputs:
        return self._request.infer(inputs)

    def input(self, key: Key = 0) -> Port:
        return self.inputs[_position(self.inputs, key, "input")]

    def output(self, key: Key = 0) -> Port:
        return self.outputs[_position(self.outputs, key, "output")]

    def reset_state(self) -> None:
        self._request.reset_state()

    def create_infer_request(self) -> InferRequest:
        return InferRequest(self._model)

    def create_generator(self, *, draft: "Draft" = "none", draft_tokens: int | None = None) -> _core.Generator:
        return _core.create_generator(self._model, *_drafter(draft), draft_tokens)

    def create_engine(
        self,
        *,
        step_rows: int = 512,
        max_sequences: int = 256,
        prefix_caching: bool = True,
        draft: "Draft" = "none",
        draft_tokens: int | None = None,
    ) -> "Engine":
        return Engine(
            self,
            step_rows=step_rows,
            max_sequences=max_sequences,
            prefix_caching=prefix_caching,
            draft=draft,
            draft_tokens=draft_tokens,
        )


LookAhead = Literal["never", "in_windows", "everywhere"]
"""The layers in which each of a picture's rows sees all the others."""


class PromptEmbeddings(NamedTuple):
    """Rows [count, width] that the model reads for the prompt's tokens from `start` on. See nibble/generator.hpp."""

    start: int
    rows: ArrayLike
    positions: ArrayLike | None = None
    look_ahead: LookAhead = "never"


Draft = Literal["none", "lookup"] | CompiledModel
"""Where speculative decoding gets its drafts: nowhere, from the text so far, or from a small model."""


def _drafter(draft: Draft) -> tuple[bool, _core.CompiledModel | None]:
    if isinstance(draft, CompiledModel):
        return False, draft._model
    if draft not in ("none", "lookup"):
        raise Error(f'draft must be "none", "lookup" or a CompiledModel, not {draft!r}')
    return draft == "lookup", None


class Engine(_core.Engine):
    """Generates for many requests at once, by continuous batching. The options are those of nibble/engine.hpp."""

    def __init__(
        self,
        model: CompiledModel,
        *,
        step_rows: int = 512,
        max_sequences: int = 256,
        prefix_caching: bool = True,
        draft: Draft = "none",
        draft_tokens: int | None = None,
    ) -> None:
        super().__init__(model._model, step_rows, max_sequences, prefix_caching, *_drafter(draft), draft_tokens)


class Core:
    """A model is an .xml file, or an export's folder. A device is GPU, CPU, GPU.1, ..., or a list: "GPU:6G,CPU".

    Without a device it takes the best. The options, given as keywords or in `config`, are those of nibble/options.hpp.
    """

    def get_available_devices(self) -> list[str]:
        return _core.available_devices()

    @property
    def available_devices(self) -> list[str]:
        return self.get_available_devices()

    def get_device_info(self, device_name: str = "") -> _core.DeviceInfo:
        return _core.device_info(device_name)

    def compile_model(
        self,
        model: str | os.PathLike[str],
        device_name: str = "",
        config: Mapping[str, object] | None = None,
        **options: object,
    ) -> CompiledModel:
        return CompiledModel(_core.compile_model(model, device_name, {**(config or {}), **options}))

    def explain(
        self,
        model: str | os.PathLike[str],
        device_name: str = "",
        shapes: Mapping[str, Sequence[int]] | None = None,
        **options: object,
    ) -> _core.Explanation:
        """The kernels that would run for inputs of these shapes. The device may be a .json description."""
        return _core.explain(model, device_name, options, dict(shapes or {}))

    def explain_step(
        self, model: str | os.PathLike[str], device_name: str = "", tokens: int = 1, past: int = 0, **options: object
    ) -> _core.Explanation:
        """The same for a language model's step of `tokens` after `past` others, as an Engine runs it."""
        return _core.explain_step(model, device_name, options, tokens, past)
