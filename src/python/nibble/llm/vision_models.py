"""How each family turns a picture into rows for its language model. transformers prepares, and Nibble infers."""

import itertools
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from nibble import CompiledModel, Error
from nibble.llm.text import Vocabulary
from nibble.runtime import LookAhead

if TYPE_CHECKING:
    from PIL.Image import Image

Array = NDArray[Any]
Block = tuple[Array, Array | None]
"""The rows for one run of picture tokens, and their positions if the model has M-RoPE."""


@dataclass(frozen=True)
class Parts:
    """What a family is made from."""

    config: Mapping[str, Any]
    vocabulary: Vocabulary
    processor: Callable[..., Mapping[str, Any]]
    compile: Callable[[str], CompiledModel]
    """Loads openvino_NAME_model.xml."""


@dataclass(frozen=True)
class Prepared:
    tokens: list[int]
    """They take the place of the one that the chat template wrote."""
    blocks: list[Callable[[], Block]]
    """Each runs the vision model."""


class VisionModel(ABC):
    def __init__(self, parts: Parts, place: int) -> None:
        self._parts = parts
        self.place = place
        """The token that each of a picture's rows stands in for."""
        self.mark = place
        """The token that the chat template writes for a picture."""
        self.look_ahead: LookAhead = "never"

    @abstractmethod
    def prepare(self, picture: "Image", small: bool) -> Prepared: ...


def load_processor(folder: Path) -> Callable[..., Mapping[str, Any]]:
    """Its variant on Pillow, which needs no PyTorch."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    try:
        import PIL  # noqa: F401
        import transformers
        from transformers.models.auto.image_processing_auto import AutoImageProcessor
    except ImportError as error:
        raise Error(f"pictures need transformers and Pillow, which are nibble's extra [pictures]: {error}") from error
    has_backends = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 4)
    try:
        variant: dict[str, Any] = {"backend": "pil"} if has_backends else {"use_fast": False}
        processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False, **variant)
    except Exception as error:  # Its errors have no common base.
        raise Error(f"transformers cannot make an image processor from {folder}: {error}") from error
    return lambda picture, **options: processor(
        [picture], return_tensors="np", input_data_format="channels_last", **options
    )


class Idefics3(VisionModel):
    """SmolVLM sees a picture as a grid of square tiles, and once more as a whole in one."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts, parts.config["image_token_id"])
        vision = parts.config["vision_config"]
        self._patch = vision["patch_size"]
        self._side = vision["image_size"] // self._patch
        self._word = parts.vocabulary.tokenizer.library.id_to_token(self.place)
        self._rows = self._side**2 // parts.config["scale_factor"] ** 2
        self._model = parts.compile("vision_embeddings")

    def prepare(self, picture: "Image", small: bool) -> Prepared:
        options = {"do_image_splitting": False} if small else {}
        processed = self._parts.processor(picture, return_row_col_info=True, **options)
        rows, columns = (int(processed[name][0][0]) for name in ("rows", "cols"))
        edge, tile = "<fake_token_around_image>", self._word * self._rows
        lines = ["".join(f"{edge}<row_{y + 1}_col_{x + 1}>{tile}" for x in range(columns)) for y in range(rows)]
        text = "\n".join([*lines, "", ""] if lines else []) + f"{edge}<global-img>{tile}{edge}"
        tokens = self._parts.vocabulary.encode(text, add_special_tokens=False)
        return Prepared(tokens, [partial(self._embed, tile) for tile in processed["pixel_values"][0]])

    def _embed(self, tile: Array) -> Block:
        """One at a time, so that memory and kernels do not depend on the picture."""
        height, width = (size // self._patch for size in tile.shape[1:])
        y, x = (np.arange(size) * self._side // size for size in (height, width))
        inputs = {
            "pixel_values": tile[None],
            "patch_attention_mask": np.ones((1, height, width), bool),
            "patch_position_ids": (y[:, None] * self._side + x).reshape(1, -1),
        }
        rows = self._model(inputs)[0]
        return rows.reshape(-1, rows.shape[-1]), None


class Qwen35(VisionModel):
    """Qwen3.5 sees a picture in its own shape, as patches of which each square of four becomes a token."""

    # All patches attend to each other, and the processor would allow 65,536 of them.
    MOST_TOKENS, FEW_TOKENS = 2048, 256

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts, parts.config["image_token_id"])
        vision = parts.config["vision_config"]
        self._merge, self._patch = vision["spatial_merge_size"], vision["patch_size"]
        self._side = math.isqrt(vision["num_position_embeddings"])
        turning = vision["hidden_size"] // vision["num_heads"] // 2
        self._frequencies = 1e4 ** -(np.arange(0, turning, 2) / turning)
        self._patches = parts.compile("vision_embeddings")
        self._merger = parts.compile("vision_embeddings_merger")
        every_place = np.arange(self._side**2)
        self._places = parts.compile("vision_embeddings_pos")(np.tile(every_place, (4, 1)))[0][0].copy()

    def prepare(self, picture: "Image", small: bool) -> Prepared:
        most = (self.FEW_TOKENS if small else self.MOST_TOKENS) * (self._merge * self._patch) ** 2
        if (shrink := math.sqrt(picture.width * picture.height / most)) > 1:
            picture = picture.resize((max(int(picture.width / shrink), 1), max(int(picture.height / shrink), 1)))
        processed = self._parts.processor(picture)
        _, height, width = map(int, processed["image_grid_thw"][0])
        tokens = [self.place] * (height * width // self._merge**2)
        return Prepared(tokens, [partial(self._embed, processed["pixel_values"], height, width)])

    def _embed(self, patches: Array, height: int, width: int) -> Block:
        merge = self._merge
        # The patches come square by square.
        squares = np.indices((height, width)).reshape(2, height // merge, merge, width // merge, merge)
        y, x = squares.transpose(0, 1, 3, 2, 4).reshape(2, -1)
        inputs = {
            "hidden_states": self._patches(patches)[0] + self._learned_places(y, x, height, width),
            "attention_mask": np.zeros((1, 1, len(y)), np.float32),
            "rotary_pos_emb": np.hstack([np.outer(axis, self._frequencies) for axis in (y, x)]),
        }
        return self._merger(inputs)[0], np.indices((1, height // merge, width // merge)).reshape(3, -1)

    def _learned_places(self, y: Array, x: Array, height: int, width: int) -> Array:
        """The table for a square picture, stretched bilinearly."""

        def neighbours(axis: Array, size: int) -> list[tuple[Array, Array]]:
            exact = np.linspace(0, self._side - 1, size, dtype=np.float32)[axis]
            below = exact.astype(int)
            return [(below, 1 - exact % 1), (np.minimum(below + 1, self._side - 1), exact % 1)]

        corners = itertools.product(neighbours(y, height), neighbours(x, width))
        return np.asarray(sum(self._places[i * self._side + j] * (a * b)[:, None] for (i, a), (j, b) in corners))


class Gemma3(VisionModel):
    """Gemma 3 sees a picture as one square, between empty lines."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts, parts.config["image_token_index"])
        self.mark, self.look_ahead = parts.config["boi_token_index"], "everywhere"
        gap = parts.vocabulary.encode("\n\n", add_special_tokens=False)
        places = [self.place] * parts.config["mm_tokens_per_image"]
        self._tokens = [*gap, self.mark, *places, parts.config["eoi_token_index"], *gap]
        self._model = parts.compile("vision_embeddings")

    def prepare(self, picture: "Image", small: bool) -> Prepared:
        pixels = self._parts.processor(picture, do_pan_and_scan=False)["pixel_values"]
        return Prepared(self._tokens, [lambda: (self._model(pixels)[0][0], None)])


class Gemma4(VisionModel):
    """Gemma 4 sees a picture in its own shape, scaled to a budget of tokens."""

    FEW_TOKENS = 70

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts, parts.config["image_token_id"])
        if parts.config["text_config"].get("use_bidirectional_attention") == "vision":
            self.look_ahead = "in_windows"
        self._opening, self._closing = parts.config["boi_token_id"], parts.config["eoi_token_id"]
        self._model = parts.compile("vision_embeddings")

    def prepare(self, picture: "Image", small: bool) -> Prepared:
        processed = self._parts.processor(picture, **({"max_soft_tokens": self.FEW_TOKENS} if small else {}))
        places = [self.place] * int(processed["num_soft_tokens_per_image"][0])
        inputs = {name: processed[name] for name in ("pixel_values", "image_position_ids")}
        return Prepared([self._opening, *places, self._closing], [lambda: (self._model(inputs)[0], None)])


FAMILIES: dict[str, Callable[[Parts], VisionModel]] = {
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "idefics3": Idefics3,
    "smolvlm": Idefics3,
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35,
}
"""By the model_type in config.json."""
