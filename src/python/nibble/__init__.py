"""Runs OpenVINO IR models on any OpenCL device: `nibble.Core().compile_model(path)({"x": array})["y"]`."""

from nibble._core import (
    Cancelled,
    CandidateReport,
    DeviceInfo,
    DeviceTensor,
    EngineEvent,
    EngineStatistics,
    Error,
    Explanation,
    Generation,
    Generator,
    Kernels,
    NodeReport,
    OutOfMemory,
    Port,
    ProfilingInfo,
    TokenLogprobs,
    VariableState,
    version,
)
from nibble.runtime import CompiledModel, Core, Engine, InferRequest, Outputs

__version__ = version
__all__ = [
    "Cancelled",
    "CandidateReport",
    "CompiledModel",
    "Core",
    "DeviceInfo",
    "DeviceTensor",
    "Engine",
    "EngineEvent",
    "EngineStatistics",
    "Error",
    "Explanation",
    "Generation",
    "Generator",
    "InferRequest",
    "Kernels",
    "NodeReport",
    "OutOfMemory",
    "Outputs",
    "Port",
    "ProfilingInfo",
    "TokenLogprobs",
    "VariableState",
]
