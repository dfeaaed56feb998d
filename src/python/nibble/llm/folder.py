"""Finds an exported model, and reads the files that lie beside it."""

import json
import re
import shlex
from pathlib import Path
from typing import Any

from nibble import Error

MODEL, WEIGHTS = "openvino_model.xml", "openvino_model.bin"
FILES = [MODEL, WEIGHTS, "tokenizer.json", "*config.json", "special_tokens_map.json", "chat_template.*"]
FILES += ["additional_chat_templates/*.jinja"]
LANGUAGE_MODEL = "openvino_language_model.xml"
"""What a multimodal export has in place of MODEL."""
PARTS = "language", "text_embeddings*", "vision_embeddings*"
FILES += [f"openvino_{part}_model.{suffix}" for part in PARTS for suffix in ("xml", "bin")]
OTHER_FORMATS = {
    ".gguf": "a GGUF file, llama.cpp's format",
    ".onnx": "an ONNX model",
    ".safetensors": "a checkpoint's weights",
    ".pt": "a PyTorch checkpoint",
    ".pth": "a PyTorch checkpoint",
    ".bin": "a file of weights",
    ".xml": f"not named {MODEL}",
}


def _is_export(folder: Path) -> bool:
    return (folder / MODEL).exists() or (folder / LANGUAGE_MODEL).exists()


def locate(model: str) -> Path:
    """`model` is a folder, one of the export's files in it, or a Hugging Face id, which is downloaded."""
    folder = Path(model).expanduser()
    if folder.is_file():
        if not any(map(folder.match, FILES)):
            raise Error(_about_file(model, folder))
        folder = folder.parent
    elif not folder.is_dir():
        if folder.suffix.lower() in OTHER_FORMATS or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model):
            raise Error(f"{model} is neither a folder nor a Hugging Face id, and there is no such file")
        if not _is_export(folder := download(model)):
            # Only the settings were downloaded, and a checkpoint has no openvino_config.json.
            is_checkpoint = (folder / "config.json").exists() and not (folder / "openvino_config.json").exists()
            raise Error(f"{model} has no {MODEL}. {_export(model if is_checkpoint else None)}")
    if not _is_export(folder):
        raise Error(_about_folder(folder))
    return folder


def _export(checkpoint: str | Path | None) -> str:
    """optimum-cli cannot tell a local checkpoint's task."""
    what = "it" if checkpoint else "the original checkpoint, whose folder or Hugging Face id is CHECKPOINT"
    source = shlex.quote(str(checkpoint or "CHECKPOINT"))
    command = f"optimum-cli export openvino -m {source} --task text-generation-with-past --weight-format int4 FOLDER"
    return f"Export {what}, and give FOLDER as MODEL: {command}"


def _is_checkpoint(folder: Path) -> bool:
    weights = [*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")]
    return bool(weights) and (folder / "config.json").exists()


def _about_file(model: str, path: Path) -> str:
    folder = path.parent
    what = f"{model} is {OTHER_FORMATS.get(path.suffix.lower(), 'no part of an export')}, and nibble-llm reads {MODEL}."
    if _is_export(folder):
        what += f" For the export that lies beside it, give {shlex.quote(str(folder))} as MODEL."
    is_weights = path.suffix == ".safetensors" or path.match("pytorch_model*.bin")
    return f"{what} {_export(folder if is_weights and _is_checkpoint(folder) else None)}"


def _about_folder(folder: Path) -> str:
    if _is_checkpoint(folder):
        return f"{folder} is a Hugging Face checkpoint, and has no {MODEL}. {_export(folder)}"
    if inner := sorted(path for name in (MODEL, LANGUAGE_MODEL) for path in folder.glob(f"*/{name}")):
        return f"{folder} has no {MODEL}, but a folder in it has: give {shlex.quote(str(inner[0].parent))} as MODEL"
    if parts := sorted(path.name for path in folder.glob("openvino_*_model.xml")):
        return f"{folder} is an export in several parts ({', '.join(parts)}), and nibble-llm runs decoders only"
    other = min((path for suffix in OTHER_FORMATS for path in folder.glob(f"*{suffix}")), default=None)
    holds = f" {other.name} is {OTHER_FORMATS.get(other.suffix, 'no model')}." if other else ""
    return f"{folder} has no {MODEL}.{holds} {_export(None)}"


def download(model: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(model, allow_patterns=FILES))
    except Exception as error:  # Its network errors have no common base.
        raise Error(f"there is no folder {model}, and it cannot be downloaded from Hugging Face: {error}") from error


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise Error(f"cannot read {path}: {error}") from error


def read_settings(path: Path) -> dict[str, Any]:
    """A JSON object; empty if the file is absent."""
    try:
        settings = json.loads(read_text(path)) if path.exists() else {}
    except (ValueError, RecursionError) as error:
        raise Error(f"cannot read {path}: it is not valid JSON: {error}") from error
    if not isinstance(settings, dict):
        raise Error(f"cannot read {path}: it is not a JSON object")
    return settings
