"""Exports the models that the comparison tests use, with optimum-intel.

    python export_models.py OUT_DIR smollm2 llama-asym qwen3-sym ...

`smollm2` is the real SmolLM2-135M-Instruct and `smollm2-cut` its first four layers. The others are small models with
seeded random weights, named FAMILY-SCHEME with one of SCHEMES, and resnet18 and the real models of OTHER_MODELS, named
NAME-fp16 or NAME-int8. A model that is already in OUT_DIR is kept.

If a checkpoint cannot be downloaded, the other models are still exported, and the exit status is 75. Any other failure
ends the script with status 1.
"""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import no_telemetry  # noqa: F401

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

OTHER_MODELS = {
    "minilm": ["sentence-transformers/all-MiniLM-L6-v2", "--task", "feature-extraction", "--library", "transformers"],
    "distilgpt2": ["distilbert/distilgpt2", "--task", "text-generation-with-past"],
    "t5": ["google-t5/t5-small", "--task", "text2text-generation-with-past"],
    "vit": ["google/vit-base-patch16-224", "--task", "image-classification"],
    "whisper": ["openai/whisper-tiny", "--task", "automatic-speech-recognition-with-past"],
    "smolvlm": ["HuggingFaceTB/SmolVLM-256M-Instruct", "--task", "image-text-to-text"],
}
RESNET = "timm/resnet18.a1_in1k"

SMALL_SHAPE: dict[str, Any] = {
    "vocab_size": 1000,
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.06,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}

# Three layers with the gated delta rule, and then one with attention.
DELTA_NET: dict[str, Any] = {
    "num_hidden_layers": 4,
    "head_dim": 64,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}

# For the families that are exported with their vision tower.
VISION: dict[str, dict[str, Any]] = {
    "qwen3_5": {
        "vision_config": {
            "depth": 1,
            "hidden_size": 128,
            "intermediate_size": 128,
            "num_heads": 2,
            "out_hidden_size": 256,
            "num_position_embeddings": 64,
        },
        "image_token_id": 996,
        "video_token_id": 997,
        "vision_start_token_id": 998,
        "vision_end_token_id": 999,
    },
    "gemma3_vision": {
        "vision_config": {
            "num_hidden_layers": 1,
            "hidden_size": 32,
            "intermediate_size": 64,
            "num_attention_heads": 2,
            "image_size": 32,
            "patch_size": 8,
        },
        "mm_tokens_per_image": 4,
        "boi_token_index": 997,
        "eoi_token_index": 998,
        "image_token_index": 999,
    },
    "gemma4": {
        "vision_config": {
            "num_hidden_layers": 1,
            "hidden_size": 32,
            "intermediate_size": 32,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "head_dim": 16,
            "position_embedding_size": 128,
        },
        "audio_config": None,
        "video_token_id": 997,
        "audio_token_id": 998,
        "image_token_id": 999,
    },
}

FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {"rope_theta": 1e6},
    "qwen3": {"head_dim": 128},
    "mistral": {"sliding_window": 24},
    "phi3": {"sliding_window": 40},
    "phi3_longrope": {
        "model_type": "phi3",
        "original_max_position_embeddings": 64,
        "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 32, "long_factor": [2.0 + i for i in range(32)]},
    },
    "gemma2": {"head_dim": 64, "sliding_window": 24, "query_pre_attn_scalar": 64},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {"head_dim": 64, "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
    "qwen2_moe": {
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 384,
    },
    "qwen3_next": {
        **DELTA_NET,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 128,
    },
    "qwen3_5": {
        **DELTA_NET,
        "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]},
    },
    "lfm2": {
        "num_hidden_layers": 3,
        "layer_types": ["conv", "full_attention", "conv"],
        "block_auto_adjust_ff_dim": False,
    },
    "gpt_oss": {
        "head_dim": 64,
        "sliding_window": 24,
        "intermediate_size": 256,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "max_position_embeddings": 131072,
    },
    "granitemoe": {
        "intermediate_size": 128,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "attention_multiplier": 0.1,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.22,
        "logits_scaling": 6.0,
    },
    "gemma3": {
        "model_type": "gemma3_text",
        "head_dim": 64,
        "sliding_window": 24,
        "query_pre_attn_scalar": 64,
        "layer_types": ["sliding_attention", "full_attention"],
    },
}
FAMILIES["gemma3_vision"] = FAMILIES["gemma3"]
# The last two layers attend to the caches of the first two.
FAMILIES["gemma4"] = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "head_dim": 64,
    "global_head_dim": 128,
    "sliding_window": 24,
    "final_logit_softcapping": 30.0,
    "vocab_size_per_layer_input": 1000,
    "hidden_size_per_layer_input": 128,
}

# As the 26B model: experts beside the MLP, no inputs for each layer, and keys as values where attention is full.
FAMILIES["gemma4_moe"] = {
    **FAMILIES["gemma4"],
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 2,
    "moe_intermediate_size": 128,
}
VISION["gemma4_moe"] = VISION["gemma4"]

SCHEMES = {
    "asym": ["--weight-format", "int4"],
    "sym": ["--weight-format", "int4", "--sym"],
    "sym32": ["--weight-format", "int4", "--sym", "--group-size", "32"],
    "mixed": ["--weight-format", "int4", "--ratio", "0.5"],
    "mxfp4": ["--weight-format", "mxfp4"],
}

# Noise for the parameters that start out constant and need more than most. gpt-oss clamps its gates at 7.
NOISE = {"gate_up_proj_bias": 4.0, "down_proj_bias": 0.2, "sinks": 2.0, "mm_input_projection_weight": 0.2}


class DownloadError(Exception):
    pass


def download(repository: str) -> str:
    """The only step that uses the network, so that a failure in any other is known to be the export's own."""
    from huggingface_hub import snapshot_download

    try:
        patterns = ["*.json", "*.txt", "*.model", "model.safetensors"]
        return str(snapshot_download(repository, allow_patterns=patterns, ignore_patterns="*/*"))
    except Exception as error:  # Its releases use different HTTP libraries, whose errors share no base class.
        raise DownloadError(f"cannot download {repository}: {error}") from error


def save_random_model(family: str, folder: Path) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    torch.manual_seed(0)
    settings = {**SMALL_SHAPE, **FAMILIES[family]}
    if family in VISION:
        config = AutoConfig.for_model(
            family.removesuffix("_vision").removesuffix("_moe"), text_config=settings, **VISION[family]
        )
        model = AutoModelForImageTextToText.from_config(config)
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**{"model_type": family, **settings}))
    with torch.no_grad():
        # Biases start at 0 and norm weights at 1, which would hide a kernel that ignores them.
        for name, parameter in model.named_parameters():
            if noise := NOISE.get(name.rpartition(".")[2], 0.2 if parameter.ndim == 1 else 0):
                parameter.add_(noise * torch.randn_like(parameter))
            # As it starts out, the delta rule forgets a token by the next, which would hide a wrong state.
            if name.endswith(".A_log"):
                parameter.sub_(5)
            # Gemma 4 does not scale its scores, so with weights near 1 its softmax would magnify every rounding.
            if family.startswith("gemma4") and name.endswith(".q_norm.weight"):
                parameter.div_(parameter.numel() ** 0.5)
        # The exporter drops a factor of 1, which Gemma 4's trained layers do not have.
        for name, buffer in model.named_buffers():
            if name.endswith(".layer_scalar"):
                buffer.uniform_(0.5, 0.9)
    model.save_pretrained(folder)


def save_real_model(layers: int | None, folder: Path) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    overrides = {"num_hidden_layers": layers} if layers else {}
    checkpoint = download(REAL_MODEL)
    AutoModelForCausalLM.from_pretrained(checkpoint, **overrides).save_pretrained(folder)
    AutoTokenizer.from_pretrained(checkpoint).save_pretrained(folder)


def export_resnet(scheme: str, folder: Path) -> None:
    """optimum-intel does not export timm's models, so this takes the same steps itself."""
    import nncf
    import openvino as ov
    import timm
    import torch

    network = timm.create_model(f"local-dir:{download(RESNET)}", pretrained=True).eval()
    model = ov.convert_model(network, example_input=torch.zeros(1, 3, 224, 224), input=[-1, 3, -1, -1])
    model.input().set_names({"pixel_values"})
    ov.save_model(nncf.compress_weights(model) if scheme == "int8" else model, folder / "openvino_model.xml")


def export(name: str, destination: Path) -> None:
    from optimum.commands.optimum_cli import main as optimum_cli

    with tempfile.TemporaryDirectory(dir=destination.parent) as scratch:
        source, exported = Path(scratch, "source"), Path(scratch, "exported")
        family, _, scheme = name.partition("-")
        arguments = [str(source), "--task", "image-text-to-text" if family in VISION else "text-generation-with-past"]
        if family == "resnet18":
            export_resnet(scheme, exported)
            shutil.move(exported, destination)
            return
        if family in OTHER_MODELS:
            repository, *options = OTHER_MODELS[family]
            arguments = [download(repository), *options, "--weight-format", scheme]
        elif family == "smollm2":
            save_real_model(4 if scheme == "cut" else None, source)
            arguments += [*SCHEMES["asym"], "--group-size", "64"]  # Its width, 576, is no multiple of the default 128.
        else:
            save_random_model(family, source)
            arguments += SCHEMES[scheme]
        sys.argv = ["optimum-cli", "export", "openvino", "--disable-convert-tokenizer", "-m", *arguments, str(exported)]
        optimum_cli()
        shutil.move(exported, destination)


def main() -> None:
    names = ["smollm2", "smollm2-cut"] + [f"{family}-{scheme}" for family in FAMILIES for scheme in SCHEMES]
    names += [f"{name}-{scheme}" for name in [*OTHER_MODELS, "resnet18"] for scheme in ("fp16", "int8")]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out_dir", type=Path)
    parser.add_argument("models", nargs="+", choices=names, metavar="MODEL")
    args = parser.parse_args()
    args.out_dir.mkdir(parents=True, exist_ok=True)
    status = os.EX_OK
    for name in args.models:
        if (args.out_dir / name).exists():
            continue
        print(f"Exporting {name}", file=sys.stderr)
        try:
            export(name, args.out_dir / name)
        except DownloadError as error:
            print(f"Left out {name}: {error}", file=sys.stderr)
            status = os.EX_TEMPFAIL
    sys.exit(status)


if __name__ == "__main__":
    main()
