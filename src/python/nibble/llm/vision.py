"""Puts pictures into a prompt: their tokens, and the embeddings that the language model reads for those."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from nibble import CompiledModel, Error, PromptEmbeddings
from nibble.llm import vision_models
from nibble.llm.engine import PromptTooLong
from nibble.llm.folder import LANGUAGE_MODEL, read_settings
from nibble.llm.pictures import DEFAULT_MOST_BYTES, DEFAULT_MOST_PIXELS, read_picture
from nibble.llm.text import Vocabulary
from nibble.llm.vision_models import FAMILIES, Block, Parts

KEPT_BYTES = 256 << 20
TEXT_ONLY = "the model reads text alone"


@dataclass(frozen=True)
class Picture:
    name: str
    """For messages."""
    data: bytes
    detail: str = "auto"


@dataclass(frozen=True)
class PictureOptions:
    most_bytes: int = DEFAULT_MOST_BYTES
    """Of all of a prompt's files together."""
    most_pixels: int = DEFAULT_MOST_PIXELS
    detail: str = "high"
    """For a picture that leaves it open."""


@dataclass(frozen=True)
class _Seen:
    tokens: list[int]
    blocks: list[Block]

    @property
    def size(self) -> int:
        return sum(rows.nbytes for rows, _ in self.blocks)


class Vision:
    """A multimodal export's vision model. One thread at a time may use it."""

    def __init__(
        self,
        folder: Path,
        vocabulary: Vocabulary,
        context: int,
        compile: Callable[[Path], CompiledModel],
        options: PictureOptions,
    ) -> None:
        if not (folder / LANGUAGE_MODEL).exists():
            raise Error(TEXT_ONLY)
        config = read_settings(folder / "config.json")
        if (family := str(config.get("model_type"))) not in FAMILIES:
            raise Error(
                f"pictures work with the model types {', '.join(FAMILIES)}, and this is {family}. "
                "nibble.optimum may run it with pictures"
            )
        self.options, self._context, self._vocabulary = options, context, vocabulary
        self.progress: Callable[[str, int, int], None] = lambda *_: None
        processor = vision_models.load_processor(folder)
        try:
            self._model = FAMILIES[family](
                Parts(config, vocabulary, processor, lambda name: compile(folder / f"openvino_{name}_model.xml"))
            )
        except KeyError as error:
            raise Error(f"{folder / 'config.json'} lacks {error}, which pictures need") from error
        # A chat sends its pictures again with every turn. They are found by their whole files.
        self._seen: OrderedDict[tuple[bytes, bool], _Seen] = OrderedDict()
        self._kept_bytes = 0

    def show(self, prompt: list[int], pictures: Sequence[Picture]) -> tuple[list[int], list[PromptEmbeddings]]:
        """`prompt` has the one token for each picture that the chat template writes."""
        if (places := prompt.count(self._model.mark)) != len(pictures):
            raise Error(f"the chat template has made {places} places for pictures, and there are {len(pictures)}")
        if (size := sum(len(picture.data) for picture in pictures)) > self.options.most_bytes:
            raise Error(
                f"the pictures have {size} bytes, and the limit is {self.options.most_bytes} (--max-image-bytes)"
            )
        tokens: list[int] = []
        embeddings: list[PromptEmbeddings] = []
        done = 0
        for picture in pictures:
            index = prompt.index(self._model.mark, done)
            self._extend(tokens, prompt[done:index])
            done = index + 1
            seen = self._see(picture, len(tokens) + len(prompt) - done)
            self._extend(tokens, seen.tokens)
            start, blocks = len(tokens) - len(seen.tokens), iter(seen.blocks)
            for kind, run in itertools.groupby(seen.tokens):
                if kind == self._model.place:
                    embeddings.append(PromptEmbeddings(start, *next(blocks), self._model.look_ahead))
                start += len(list(run))
        self._extend(tokens, prompt[done:])
        return tokens, embeddings

    def _extend(self, tokens: list[int], more: list[int]) -> None:
        """Line breaks that meet get the tokens that they would have in one text."""
        meeting = [self._vocabulary.tokenizer.library.decode([token], False) for token in tokens[-1:] + more[:1]]
        if len(meeting) == 2 and all(set(text) == {"\n"} for text in meeting):
            tokens[-1:] = self._vocabulary.encode("".join(meeting), add_special_tokens=False) + more[1:]
        else:
            tokens += more

    def _see(self, picture: Picture, other_tokens: int) -> _Seen:
        small = (self.options.detail if picture.detail == "auto" else picture.detail) == "low"
        if seen := self._seen.get(key := (picture.data, small)):
            self._seen.move_to_end(key)
            self._check_room(picture, len(seen.tokens), other_tokens)
            return seen
        try:
            prepared = self._model.prepare(read_picture(picture.data, self.options.most_pixels), small)
        except (Error, ValueError) as error:
            raise Error(f"cannot use {picture.name}: {error}") from error
        self._check_room(picture, len(prepared.tokens), other_tokens)
        seen, stage = _Seen(prepared.tokens, []), f"Looking at {picture.name}"
        for compute in prepared.blocks:
            seen.blocks.append(compute())
            self.progress(stage, len(seen.blocks), len(prepared.blocks))
        runs = [len(list(run)) for kind, run in itertools.groupby(seen.tokens) if kind == self._model.place]
        if runs != (rows := [len(rows) for rows, _ in seen.blocks]):
            raise Error(
                f"the model's files disagree: {picture.name} takes {sum(runs)} tokens and gives {sum(rows)} rows"
            )
        self._seen[key] = seen
        self._kept_bytes += len(picture.data) + seen.size
        while self._kept_bytes > KEPT_BYTES:
            (data, _), oldest = self._seen.popitem(last=False)
            self._kept_bytes -= len(data) + oldest.size
        return seen

    def _check_room(self, picture: Picture, tokens: int, other_tokens: int) -> None:
        if tokens + other_tokens >= self._context:
            raise PromptTooLong(
                f"{picture.name} takes {tokens} tokens beside at least {other_tokens} others, which is too long: "
                f"the model's context length is {self._context}, the answer included"
            )
