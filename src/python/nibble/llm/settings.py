"""What a model's publisher says about generating with it, read as transformers reads it."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from nibble import Error
from nibble.llm.folder import read_settings

DEFAULT_CONTEXT = 4096
# transformers' defaults. Old configurations spell the second out, where it says nothing about the model.
DEFAULT_TOP_K, DEFAULT_MAX_LENGTH = 50, 20
# The device takes the options as 32-bit floats.
SMALLEST, LARGEST = 1e-37, 1e37

# The settings that change an answer and that the sampler lacks, with the values that ask for nothing.
UNSUPPORTED: dict[str, list[object]] = {
    "bad_words_ids": [[]],
    "begin_suppress_tokens": [[]],
    "constraints": [[]],
    "dola_layers": [],
    "encoder_no_repeat_ngram_size": [0],
    "encoder_repetition_penalty": [1],
    "exponential_decay_length_penalty": [],
    "force_words_ids": [[]],
    "forced_bos_token_id": [],
    "forced_eos_token_id": [],
    "guidance_scale": [1],
    "max_time": [],
    "min_length": [0, 1],
    "no_repeat_ngram_size": [0],
    "num_beam_groups": [1],
    "num_beams": [1],
    "num_return_sequences": [1],
    "penalty_alpha": [0],
    "sequence_bias": [[], {}],
    "suppress_tokens": [[]],
    "token_healing": [False],
    "watermarking_config": [],
}
UNSUPPORTED_IN_SAMPLING: dict[str, list[object]] = {
    "epsilon_cutoff": [0],
    "eta_cutoff": [0],
    "top_h": [],
    "typical_p": [1],
}


@dataclass(frozen=True)
class Sampling:
    """As for Generator.generate. By default the answer may fill the context, and the seed is random."""

    max_new_tokens: int | None = None
    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    repetition_penalty: float = 1
    seed: int | None = None

    def but(self, **changes: Any) -> "Sampling":  # noqa: ANN401
        """A change to None is no change. One to a field of AdjustedSampling gives that."""
        own = vars(self)
        changed = own | {name: value for name, value in changes.items() if value is not None}
        return (type(self) if len(changed) == len(own) else AdjustedSampling)(**changed)

    def _rules(self) -> list[tuple[str, bool, str]]:
        return [
            ("max_new_tokens", (self.max_new_tokens or 0) >= 0, "0 or more"),
            ("temperature", 0 <= self.temperature <= LARGEST, "finite, and 0 or more"),
            ("top_k", 0 <= self.top_k < 2**31, "0 or more, and below 2^31"),
            ("top_p", SMALLEST <= self.top_p <= 1, "above 0 and at most 1"),
            ("repetition_penalty", SMALLEST <= self.repetition_penalty <= LARGEST, "finite and above 0"),
        ]

    def check(self) -> None:
        for name, usable, wanted in self._rules():
            if not usable:
                raise Error(f"{name} must be {wanted}, not {getattr(self, name)}")


@dataclass(frozen=True)
class AdjustedSampling(Sampling):
    """With the options that few answers use. Programs compare and unpack a Sampling, so its fields are fixed."""

    min_p: float = 0
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: dict[int, float] = field(default_factory=dict)
    min_new_tokens: int = 0

    def _rules(self) -> list[tuple[str, bool, str]]:
        return [
            *super()._rules(),
            ("min_p", 0 <= self.min_p <= 1, "between 0 and 1"),
            ("presence_penalty", abs(self.presence_penalty) <= LARGEST, "finite"),
            ("frequency_penalty", abs(self.frequency_penalty) <= LARGEST, "finite"),
            ("min_new_tokens", 0 <= self.min_new_tokens < 2**31, "0 or more, and below 2^31"),
        ]


def asking_for(given: Mapping[str, object], idle_values: Mapping[str, list[object]]) -> list[str]:
    """The names in `idle_values` that `given` sets to something else."""
    return [name for name, idle in idle_values.items() if given.get(name) is not None and given[name] not in idle]


def _as_list(value: object) -> object:
    return value if isinstance(value, list) else [value]


class Config(BaseModel):
    """config.json, or generation_config.json. Numbers may be written as strings."""

    model_config = ConfigDict(extra="allow")

    eos_token_id: Annotated[list[Annotated[int, Field(gt=-(2**31), lt=2**31)] | None], BeforeValidator(_as_list)] = []


class GenerationConfig(Config):
    do_sample: bool = False
    temperature: float = 1
    top_k: int = DEFAULT_TOP_K
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0
    min_new_tokens: int = 0
    max_new_tokens: int | None = None
    max_length: int | None = None
    stop_strings: Annotated[list[str], BeforeValidator(_as_list)] = []


class Lengths(BaseModel):
    """The names that architectures give their context length, in order of preference."""

    max_position_embeddings: int | None = None
    n_positions: int | None = None
    max_seq_len: int | None = None
    seq_length: int | None = None


Parsed = TypeVar("Parsed", bound=BaseModel)


def _layers(path: Path, kind: type[Parsed]) -> list[Parsed]:
    """A file's own settings, and then those of the language model within it."""
    outer = read_settings(path)
    layers = [outer, *(outer[name] for name in ("text_config", "decoder") if isinstance(outer.get(name), dict))]
    try:
        return [kind.model_validate({k: v for k, v in layer.items() if v is not None}) for layer in layers]
    except ValidationError as error:
        first = error.errors()[0]
        raise Error(f"cannot read {path}: {first['loc'][0]} is {first['input']!r}. {first['msg']}") from error


def _generation_file(folder: Path) -> Path:
    own = folder / "generation_config.json"
    return own if own.exists() else folder / "config.json"


def generation_config(folder: Path) -> GenerationConfig:
    merged: dict[str, Any] = {}
    for layer in reversed(_layers(_generation_file(folder), GenerationConfig)):
        merged |= layer.model_dump(exclude_unset=True)
    if merged.get("max_length") == DEFAULT_MAX_LENGTH:
        del merged["max_length"]
    return GenerationConfig.model_validate(merged)


def end_token_ids(folder: Path) -> set[int]:
    layers = [layer for name in ("config.json", "generation_config.json") for layer in _layers(folder / name, Config)]
    return {token for layer in layers for token in layer.eos_token_id if token is not None and token >= 0}


def recommended_sampling(folder: Path) -> Sampling:
    config = generation_config(folder)
    sampling = Sampling(config.max_new_tokens, repetition_penalty=config.repetition_penalty).but(
        presence_penalty=config.presence_penalty or None,
        frequency_penalty=config.frequency_penalty or None,
        min_new_tokens=config.min_new_tokens or None,
    )
    if not config.do_sample:
        return sampling
    return sampling.but(
        temperature=config.temperature,
        top_k=max(config.top_k, 0),
        top_p=config.top_p or SMALLEST,
        min_p=config.min_p or None,
    )


def warn_of_unsupported(folder: Path, may_sample: bool) -> None:
    config = generation_config(folder)
    unsupported = UNSUPPORTED | (UNSUPPORTED_IN_SAMPLING if config.do_sample and may_sample else {})
    if names := asking_for(config.model_extra or {}, unsupported):
        cause = f"{_generation_file(folder)} sets {' and '.join(names)}, which Nibble does not support"
        print(f"nibble-llm: warning: {cause} and answers without", file=sys.stderr)


def context_length(folder: Path) -> int:
    layers = reversed(_layers(folder / "config.json", Lengths))
    return next((length for layer in layers for _, length in layer if length and length > 0), DEFAULT_CONTEXT)
