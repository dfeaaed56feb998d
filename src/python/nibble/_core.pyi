import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from numpy.typing import ArrayLike, NDArray

version: str

_Embeddings = (
    tuple[int, ArrayLike] | tuple[int, ArrayLike, ArrayLike | None] | tuple[int, ArrayLike, ArrayLike | None, str]
)

class Error(RuntimeError): ...
class OutOfMemory(Error): ...
class Cancelled(Error): ...

class DeviceInfo:
    id: str
    name: str
    tier: str
    description: str

class CandidateReport:
    kernel: str
    priority: int
    rejected: str

class NodeReport:
    name: str
    primitive: str
    details: str
    shape: list[int]
    kernel: str
    weights_layout: str
    knobs: str
    launches: int
    sources: list[str]
    candidates: list[CandidateReport]

class Explanation:
    """What the selector chose for each node. `str` gives the table of `nibble explain --all`."""

    device: str
    nodes: list[NodeReport]
    batching: str
    def to_summary(self) -> str: ...
    def to_json(self) -> str: ...
    def to_dot(self) -> str: ...

class ProfilingInfo:
    node_name: str
    primitive: str
    kernel: str
    bytes: int
    launches: int
    start_us: float
    duration_us: float

class Port:
    """An input or output. A size of -1 is dynamic, and the shape is None if the rank is too."""

    names: list[str]
    any_name: str
    element_type: str
    shape: list[int] | None

class VariableState:
    name: str
    state: NDArray[Any]
    def reset(self) -> None: ...

class InferRequest:
    def set_input(self, index: int, array: ArrayLike, type: str | None) -> None: ...
    def get_tensor(self, name: str, /) -> NDArray[Any]: ...
    def get_output(self, index: int, /) -> NDArray[Any]: ...
    def infer(self) -> None: ...
    def start_async(self) -> None: ...
    def wait_for(self, milliseconds: int, /) -> bool: ...
    def set_callback(self, callback: Callable[[bool], object], /) -> None:
        """It is told whether the inference succeeded."""
    def cancel(self) -> None: ...
    def query_state(self) -> list[VariableState]: ...
    def reset_state(self) -> None: ...
    def trim_state(self, tokens: int, /) -> None: ...
    def get_profiling_info(self) -> list[ProfilingInfo]: ...
    def get_selection(self) -> Explanation: ...

class TokenLogprobs:
    """The model's own natural log probabilities at one place in a text, which no option or mask changes."""

    token: int
    logprob: float
    top: list[tuple[int, float]]
    """The most likely tokens with theirs, the likeliest first."""

class Generation:
    tokens: list[int]
    times: list[float]
    reused_tokens: int
    steps: int
    drafted_tokens: int
    accepted_tokens: int
    logprobs: list[TokenLogprobs]
    prompt_logprobs: list[TokenLogprobs]
    end: Literal["length", "stop_token", "callback"]

class Generator:
    """The token loop of a stateful language model. It keeps the KV cache for the start that two prompts share."""

    context: list[int]
    def generate(
        self,
        prompt: Sequence[int],
        *,
        max_new_tokens: int = 128,
        stop_tokens: Sequence[int] = (),
        temperature: float = 0,
        top_k: int = 0,
        top_p: float = 1,
        repetition_penalty: float = 1,
        seed: int = 0,
        prefill_chunk: int = 512,
        min_p: float = 0,
        presence_penalty: float = 0,
        frequency_penalty: float = 0,
        logit_bias: dict[int, float] | None = None,
        min_new_tokens: int = 0,
        logprobs: int | None = None,
        prompt_logprobs: int | None = None,
        embeddings: Sequence[_Embeddings] = (),
        on_token: Callable[[int], bool | None] | None = None,
    ) -> Generation:
        """`on_token` gets each token as it arrives, and returns False to stop."""
    def reset(self) -> None: ...
    def cancel(self) -> None:
        """From any thread. `generate` raises Cancelled, and the KV cache is emptied."""

class EngineEvent:
    """News of one request: a token, its end, or both. Each request ends exactly once."""

    request: int
    token: int | None
    end: Literal["length", "stop_token", "cancelled", "failed"] | None
    cached_tokens: int
    error: Exception | None
    logprobs: TokenLogprobs | None
    prompt_logprobs: list[TokenLogprobs]
    """Of the prompt's tokens but the first, in the request's first event."""

class EngineStatistics:
    running: int
    waiting: int
    steps: int
    computed_tokens: int
    preemptions: int
    late_masks: int
    drafted_tokens: int
    accepted_tokens: int
    failed_drafts: int
    used_pages: int
    cached_pages: int
    free_pages: int
    kv_cache_bytes: int
    launch_seconds: float
    wait_seconds: float
    host_seconds: float

class Engine:
    """Any thread may call any method, and only `step` waits for a running step."""

    def __init__(
        self,
        model: CompiledModel,
        step_rows: int,
        max_sequences: int,
        prefix_caching: bool,
        lookup: bool = False,
        draft_model: CompiledModel | None = None,
        draft_tokens: int | None = None,
    ) -> None: ...
    def add(
        self,
        prompt: Sequence[int],
        *,
        max_new_tokens: int = 128,
        stop_tokens: Sequence[int] = (),
        temperature: float = 0,
        top_k: int = 0,
        top_p: float = 1,
        repetition_penalty: float = 1,
        seed: int = 0,
        prefill_chunk: int = 512,
        min_p: float = 0,
        presence_penalty: float = 0,
        frequency_penalty: float = 0,
        logit_bias: dict[int, float] | None = None,
        min_new_tokens: int = 0,
        logprobs: int | None = None,
        prompt_logprobs: int | None = None,
        embeddings: Sequence[_Embeddings] = (),
        allowed: bytes | None = None,
    ) -> int:
        """Returns the request's number. A prompt beyond `kv_cache_tokens` raises OutOfMemory.

        With `allowed`, the mask for its first token, the request is constrained: after each token it needs an `allow`.
        """
    def allow(self, request: int, allowed: bytes) -> None:
        """Token t may come next if bit t % 8 of byte t // 8 is set. The bytes are padded to a multiple of 4."""
    def cancel(self, request: int) -> None:
        """The next `step` ends the request, and what it has computed stays cached."""
    def step(self) -> list[EngineEvent]:
        """Waits for one step. A failure ends the requests that it concerns, and is not raised."""
    def idle(self) -> bool: ...
    def statistics(self) -> EngineStatistics: ...
    def batching(self) -> str:
        """Whether requests share steps or take turns, and why."""

class CompiledModel:
    inputs: list[Port]
    outputs: list[Port]
    device: str
    def create_infer_request(self) -> InferRequest: ...

class DeviceTensor:
    element_type: str
    shape: list[int]
    def columns(self, width: int) -> DeviceTensor: ...

class Kernels:
    """Nibble's kernels on their own, as in include/nibble/kernels.hpp."""

    def __init__(self, device: str = "", **options: object) -> None: ...
    def upload(self, array: ArrayLike, element_type: str | None = None) -> DeviceTensor: ...
    def download(self, tensor: DeviceTensor) -> NDArray[Any]: ...
    def finish(self) -> None: ...
    def add_rms_norm(
        self, x: DeviceTensor, residual: DeviceTensor, weight: DeviceTensor, epsilon: float, weight_offset: float = 0
    ) -> None: ...
    def rms_norm(self, x: DeviceTensor, weight: DeviceTensor, epsilon: float, weight_offset: float = 0) -> None: ...
    def reduce(
        self,
        x: DeviceTensor,
        reduction: Literal["sum", "mean", "product", "max", "min", "argmax", "argmin"],
        axes: Sequence[int] | None = None,
        keep_dims: bool = False,
    ) -> DeviceTensor: ...
    def top_k(
        self, x: DeviceTensor, k: int, axis: int = -1, largest: bool = True
    ) -> tuple[DeviceTensor, DeviceTensor]: ...
    def combine_by_expert(self, rows: DeviceTensor, weights: DeviceTensor, experts: DeviceTensor) -> DeviceTensor: ...
    def combine(
        self, rows: DeviceTensor, weights: DeviceTensor, experts: DeviceTensor | None = None
    ) -> DeviceTensor: ...
    def last_selection(self) -> NodeReport: ...

class RankInfo:
    host: str
    device: str
    expert_bytes: int
    weight_bytes: int
    requests: int

class Ranks:
    rank: int
    size: int
    def __init__(self) -> None: ...
    @staticmethod
    def available() -> bool: ...
    def own_device(self, device: str = "") -> str: ...

class Dispatched:
    rows: DeviceTensor
    counts: list[int]

class ExpertExchange:
    """Dispatch and combine among the ranks, as in include/nibble/ranks.hpp."""

    def __init__(self, kernels: Kernels, experts: int) -> None: ...
    def first_expert(self, rank: int) -> int: ...
    def dispatch(self, rows: DeviceTensor, experts: DeviceTensor) -> Dispatched: ...
    def combine(self, arrived: Dispatched, results: DeviceTensor, weights: DeviceTensor) -> DeviceTensor: ...

def split_experts(
    ranks: Ranks, model: str | os.PathLike[str], device: str, options: dict[str, object]
) -> CompiledModel | None: ...
def describe_ranks(model: CompiledModel) -> list[RankInfo]: ...
def create_generator(
    model: CompiledModel,
    lookup: bool = False,
    draft_model: CompiledModel | None = None,
    draft_tokens: int | None = None,
) -> Generator: ...
def available_devices() -> list[str]: ...
def device_info(device: str, /) -> DeviceInfo: ...
def compile_model(model: str | os.PathLike[str], device: str, options: dict[str, object], /) -> CompiledModel: ...
def explain(
    model: str | os.PathLike[str], device: str, options: dict[str, object], shapes: Mapping[str, Sequence[int]], /
) -> Explanation: ...
def explain_step(
    model: str | os.PathLike[str], device: str, options: dict[str, object], tokens: int, past: int, /
) -> Explanation: ...
