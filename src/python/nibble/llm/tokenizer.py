"""A model's tokenizer.json and the special tokens named beside it, on any version of the tokenizers library."""

import json
import re
from collections.abc import Mapping, Set
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from nibble import Error
from nibble.llm.folder import read_settings, read_text

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# A byte-level vocabulary writes a printable byte as itself, and numbers the others from U+0100 on.
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + number): byte for number, byte in enumerate(byte for byte in range(256) if byte not in _PRINTABLE)
}


def _content(token: object) -> str | None:
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else None


def special_token_names(folder: Path) -> tuple[dict[str, str], set[str]]:
    """The tokens that have a name, such as eos_token, and all that the files beside tokenizer.json call special."""
    config, legacy = (read_settings(folder / f"{name}.json") for name in ("tokenizer_config", "special_tokens_map"))
    named: dict[str, object] = {}
    listed: list[object] = []
    # transformers lets the older file win, unless the newer one lists the added tokens.
    for settings in (legacy, config) if "added_tokens_decoder" in config else (config, legacy):
        named |= {name: token for name, token in settings.items() if name.endswith("_token") and _content(token)}
        for group in settings.get("additional_special_tokens"), settings.get("extra_special_tokens"):
            named |= group if isinstance(group, dict) else {}
            listed += group if isinstance(group, list) else []
    if isinstance(added := config.get("added_tokens_decoder"), dict):
        listed += [token for token in added.values() if isinstance(token, dict) and token.get("special")]
    texts = {name: text for name, token in named.items() if (text := _content(token))}
    return texts, {*texts.values(), *filter(None, map(_content, listed))}


def _compiled(tokenizer: Any) -> Any:  # noqa: ANN401
    # From version 1 on, only the compiled form encodes.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def _decoder_types(decoder: Mapping[str, Any] | None) -> set[str]:
    return {decoder["type"]}.union(*map(_decoder_types, decoder.get("decoders", []))) if decoder else set()


class ModelTokenizer:
    def __init__(self, path: Path, also_special: Set[str] = frozenset()) -> None:
        text = read_text(path)
        try:
            # A prompt must reach the model whole, whatever lengths the tokenizer was saved with.
            description = json.loads(text) | {"truncation": None, "padding": None}
            added = description.get("added_tokens") or []
            for token in added:
                token["special"] = token.get("special") or token["content"] in also_special
            self._description = json.dumps(description)
            self._decoders = _decoder_types(description.get("decoder"))
            self._promoted = _pieces(description["model"]["vocab"]) & (also_special - {t["content"] for t in added})
            self.library = _compiled(self._build())
        except Exception as error:  # The library raises nothing narrower.
            raise Error(f"cannot read {path}: {error}") from error
        is_new = hasattr(self.library, "added_tokens")
        self._added = self.library.added_tokens if is_new else self.library.get_added_tokens_decoder()
        self.added: dict[str, int] = {token.content: number for number, token in self._added.items()}
        self.special: dict[int, str] = {number: token.content for number, token in self._added.items() if token.special}
        unknown = description["model"].get("unk_token")
        self.unknown: int | None = self.library.token_to_id(unknown) if unknown else description["model"].get("unk_id")

    def _build(self) -> Any:  # noqa: ANN401
        tokenizer = Tokenizer.from_str(self._description)
        tokenizer.add_special_tokens(sorted(self._promoted))
        return tokenizer

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return _encode(self.library, text, add_special_tokens=add_special_tokens)

    def spell(self, token: int, previous: int | None) -> bytes:
        """What a token that is not special adds to a text. It may hold a part of a character."""
        piece = self.library.id_to_token(token) or ""
        if "ByteFallback" in self._decoders and re.fullmatch("<0x[0-9A-Fa-f]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        if "ByteLevel" in self._decoders:
            in_bytes = token not in self._added and all(char in _BYTE_OF for char in piece)
            return bytes(_BYTE_OF[char] for char in piece) if in_bytes else piece.encode()
        # How a token reads, its leading space above all, depends on the one before it.
        before = [] if previous is None else [previous]
        return str(self.library.decode([*before, token]))[len(self.library.decode(before)) :].encode()

    @cached_property
    def _ordinary_token(self) -> int | None:
        fit = (token for token in range(2000) if token not in self._added and self.library.id_to_token(token))
        return next((token for token in fit if self.spell(token, None).isalnum()), None)

    def piece(self, token: int) -> bytes:
        """What any token adds in the middle of a text. A model may have logits for tokens that are nothing."""
        if token in self.special:
            return self.special[token].encode()
        return self.spell(token, self._ordinary_token) if self.library.id_to_token(token) else b""

    def with_aliases(self, aliases: Mapping[int, str]) -> "AliasTokenizer":
        tokenizer = self._build()
        tokenizer.add_tokens(
            [
                AddedToken(alias, lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized)
                for token, alias in ((self._added[number], alias) for number, alias in aliases.items())
            ]
        )
        return AliasTokenizer(self, tokenizer, aliases)


class AliasTokenizer:
    """Makes a special token from its alias alone, and reads its usual spelling as characters."""

    def __init__(self, original: ModelTokenizer, tokenizer: Any, aliases: Mapping[int, str]) -> None:  # noqa: ANN401
        self._original, self._library = original, _compiled(tokenizer)
        self._options = {"encode_special_tokens": True}
        if self._library is tokenizer:
            tokenizer.encode_special_tokens, self._options = True, {}
        self._meant = {self._library.token_to_id(alias): token for token, alias in aliases.items()}

    def encode(self, text: str) -> list[int]:
        tokens: list[int] = []
        for token in _encode(self._library, text, add_special_tokens=False, **self._options):
            if token in self._original.special and token != self._original.unknown:
                tokens += self._characters(self._original.special[token])
            else:
                tokens.append(self._meant.get(token, token))
        return tokens

    def _characters(self, spelling: str) -> list[int]:
        """For vocabularies, such as Unigram's, that also hold a special token as an ordinary piece."""
        tokens = [self._library.token_to_id(char) for char in spelling]
        if any(token is None or token in self._original.special for token in tokens):
            raise Error(f"a message has {spelling!r}, which this tokenizer can only write as a special token")
        return tokens


def _pieces(vocabulary: Mapping[str, int] | list[list[Any]]) -> set[str]:
    return set(vocabulary) if isinstance(vocabulary, Mapping) else {piece for piece, _ in vocabulary}


def _encode(tokenizer: Any, text: str, **options: bool) -> list[int]:  # noqa: ANN401
    try:
        text.encode()
    except UnicodeError as error:
        raise Error(f"the text is not valid Unicode: {error}") from error
    try:
        # Before version 1, only the call for batches releases the GIL.
        return list(tokenizer.encode_batch([text], **options)[0].ids)
    except Exception as error:
        raise Error(f"the tokenizer cannot encode the text: {error}") from error
