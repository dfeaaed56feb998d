"""Turns texts into vectors of length 1, with an export for feature extraction."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nibble import CompiledModel, Core, Error
from nibble.llm.folder import read_settings
from nibble.llm.text import Vocabulary

POOLED, PER_TOKEN = "sentence_embedding", ("token_embeddings", "last_hidden_state")
POOLINGS = {"mean": "pooling_mode_mean_tokens", "cls": "pooling_mode_cls_token", "last": "pooling_mode_lasttoken"}
"""With their names in the settings of sentence-transformers."""
INPUTS = {"input_ids", "attention_mask", "token_type_ids", "position_ids"}
# An inference takes this many tokens, padding included, or one longer text.
BATCH_TOKENS = 4096


def _output_names(model: CompiledModel) -> set[str]:
    return {name for port in model.outputs for name in port.names}


def embeds(model: CompiledModel) -> bool:
    names = _output_names(model)
    return "logits" not in names and not names.isdisjoint([POOLED, *PER_TOKEN])


def _pooling(folder: Path, model: CompiledModel, given: str | None) -> tuple[str, str]:
    """How tokens' vectors become a text's, and why."""
    if given:
        return given, "as --pooling says"
    if POOLED in _output_names(model):
        return "own", f"the export's output {POOLED}"
    if settings := read_settings(path := folder / "1_Pooling/config.json"):
        modes = [name for name, value in settings.items() if name.startswith("pooling_mode_") and value is True]
        modes += [settings["pooling_mode"]] if "pooling_mode" in settings else []
        for pooling, name in POOLINGS.items():
            if modes in ([name], [pooling], [name.removeprefix("pooling_mode_")]):
                return pooling, f"as {path} says"
        raise Error(f"{path} asks for pooling by {modes}. Export it with --library sentence_transformers")
    architectures = str(read_settings(folder / "config.json").get("architectures"))
    is_decoder = any(name in architectures for name in ("CausalLM", "Qwen", "Llama", "Mistral"))
    return "last" if is_decoder else "mean", "a guess, since the export does not say: --pooling sets it"


def _padded(length: int) -> int:
    """Few lengths, so that recordings and kernels come back, at the cost of a quarter more at most."""
    step = max(8, 1 << max(length.bit_length() - 3, 0))
    return -(-length // step) * step


class Embedder:
    """One thread at a time may call `embed`."""

    def __init__(
        self, model: CompiledModel, folder: Path, vocabulary: Vocabulary, context: int, pooling: str | None = None
    ) -> None:
        self.vocabulary, self.context, self._model = vocabulary, context, model
        self.device = Core().get_device_info(model.device).name
        self._inputs = [next(iter(INPUTS.intersection(port.names)), port.any_name) for port in model.inputs]
        if unknown := set(self._inputs) - INPUTS:
            raise Error(f"embeddings cannot fill the model's input {min(unknown)!r}")
        self.pooling, self.why = _pooling(folder, model, pooling)
        wanted = [POOLED] if self.pooling == "own" else PER_TOKEN
        if not (outputs := [name for name in wanted if name in _output_names(model)]):
            raise Error("--pooling needs an output with a vector for each token, and the export has none")
        self._output = outputs[0]
        config = read_settings(folder / "config.json")
        self._padding = padding if isinstance(padding := config.get("pad_token_id"), int) and padding >= 0 else 0
        self.vocabulary_size = size if isinstance(size := config.get("vocab_size"), int) else None
        self.width = self.embed([vocabulary.encode("a") or [0]]).shape[1]

    def batches(self, texts: Sequence[Sequence[int]]) -> Iterator[list[int]]:
        """The texts' places, grouped for `embed` so that little is padding."""
        batch: list[int] = []
        for place in sorted(range(len(texts)), key=lambda place: len(texts[place])):
            fits = (len(batch) + 1) * _padded(len(texts[place])) <= BATCH_TOKENS and "attention_mask" in self._inputs
            if batch and not fits:
                yield batch
                batch = []
            batch.append(place)
        yield batch

    def embed(self, texts: Sequence[Sequence[int]], dimensions: int | None = None) -> NDArray[np.float32]:
        lengths = np.array([len(text) for text in texts])
        width = min(_padded(int(lengths.max())), self.context) if "attention_mask" in self._inputs else lengths[0]
        mask = np.arange(width) < lengths[:, None]
        ids = np.full(mask.shape, self._padding)
        ids[mask] = np.concatenate(texts)
        given = {
            "input_ids": ids,
            "attention_mask": mask,
            "token_type_ids": 0 * ids,
            "position_ids": mask * np.arange(width),
        }
        self._model.reset_state()
        vectors = self._model({name: given[name] for name in self._inputs})[self._output].astype(np.float32)
        if self.pooling == "mean":
            vectors = vectors.sum(axis=1, where=mask[..., None])
        elif self.pooling != "own":
            vectors = vectors[np.arange(len(texts)), lengths - 1 if self.pooling == "last" else 0]
        if not np.isfinite(vectors := vectors[:, :dimensions]).all():
            raise Error("the model's embedding is not finite")
        return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12), np.float32)


def longest_text(folder: Path, positions: int) -> int:
    """RoBERTa has two positions that no token gets, which only its tokenizer's settings tell."""
    stated = read_settings(folder / "tokenizer_config.json").get("model_max_length")
    return int(min(stated, positions)) if isinstance(stated, int | float) and stated >= 2 else positions
