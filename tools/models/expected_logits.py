"""Records what OpenVINO's CPU plugin computes for exported language models, for the comparison tests.

    python expected_logits.py MODEL_DIR ...

Each folder gets tokens.npy, a prompt and the 64 tokens that follow it, and logits.npy, the last position's logits after
the prompt and after each of those tokens. SmolLM2 continues a real question greedily; the others get
seeded random tokens. The plugin runs in f32, with dynamic quantisation and KV-cache compression off.

A mixture of experts jumps where a router's last choice ties with the runner-up, and any rounding may then pick the
other one. A random token that brings a router within 1% of a tie is drawn again.
"""

import sys
from pathlib import Path

import no_telemetry  # noqa: F401
import numpy as np
import openvino as ov
from expected_outputs import EXACT
from tokenizers import Tokenizer

STEPS = 64
RANDOM_PROMPT = 29
QUESTION = "<|im_start|>user\nWhy is the sky blue? Explain it at length.<|im_end|>\n<|im_start|>assistant\n"


def read_language_model(folder: Path) -> ov.Model:
    """A multimodal model's text embeddings are put in front of its language model."""
    if (folder / "openvino_model.xml").exists():
        return ov.Core().read_model(folder / "openvino_model.xml")
    model = ov.Core().read_model(folder / "openvino_language_model.xml")
    ids = None
    # Gemma 4 has a second table, for an input of each layer.
    for name, part in (("inputs_embeds", "text_embeddings"), ("per_layer_inputs", "text_embeddings_per_layer")):
        for port in [port for port in model.inputs if name in port.get_names()]:
            table = ov.Core().read_model(folder / f"openvino_{part}_model.xml")
            if ids is None:
                ids = table.input()
                ids.set_names({"input_ids"})
                model.add_parameters(table.get_parameters())
            for reader in table.input().get_target_inputs():
                reader.replace_source_output(ids)
            for reader in port.get_target_inputs():
                reader.replace_source_output(table.get_results()[0].input_value(0))
            model.remove_parameter(port.get_node())
    return model


def last_logits(request: ov.InferRequest, tokens: list[int], past: int) -> np.ndarray:
    inputs: dict[str, np.ndarray] = {
        "input_ids": np.array([tokens], np.int64),
        "attention_mask": np.ones((1, past + len(tokens)), np.int64),
        "position_ids": np.arange(past, past + len(tokens), dtype=np.int64)[None],
        "token_type_ids": np.zeros((1, len(tokens)), np.int64),
        "beam_idx": np.zeros(1, np.int32),
    }
    names = {name: port.get_partial_shape() for port in request.model_inputs for name in port.get_names()}
    if len(names.get("position_ids", [])) == 3:
        inputs["position_ids"] = np.stack([inputs["position_ids"]] * names["position_ids"][0].get_length())
    return np.array(request.infer({name: value for name, value in inputs.items() if name in names})[0][0, -1])


def random_tokens(folder: Path) -> list[int]:
    model = read_language_model(folder)
    # A TopK of one axis is no router: Granite sorts its rows by expert with one.
    routers = [n for n in model.get_ops() if n.get_type_name() == "TopK" and len(n.get_output_partial_shape(0)) == 2]
    model.add_outputs([router.input_value(0) for router in routers])
    request = ov.Core().compile_model(model, "CPU", EXACT).create_infer_request()

    def is_clear(tokens: list[int]) -> bool:
        request.reset_state()
        last_logits(request, tokens, 0)
        for output, router in enumerate(routers, 1):
            ranked = -np.sort(-request.get_output_tensor(output).data[-1])
            if router.input_value(0).get_node().get_type_name() != "Softmax":
                ranked = np.exp(ranked)
            chosen = router.get_output_partial_shape(0)[1].get_length()
            if ranked[chosen] > 0.99 * ranked[chosen - 1]:
                return False
        return True

    random = np.random.default_rng(0)
    tokens: list[int] = []
    while len(tokens) < RANDOM_PROMPT + STEPS:
        longer = [*tokens, int(random.integers(0, 1000))]
        tokens = longer if not routers or is_clear(longer) else tokens
    return tokens


def record(folder: Path) -> None:
    request = ov.Core().compile_model(read_language_model(folder), "CPU", EXACT).create_infer_request()
    if folder.name.startswith("smollm2"):
        tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(QUESTION).ids
        prompt = len(tokens)
    else:
        tokens, prompt = random_tokens(folder), RANDOM_PROMPT
    logits = [last_logits(request, tokens[:prompt], 0)]
    for position in range(prompt, prompt + STEPS):
        if position == len(tokens):
            tokens.append(int(logits[-1].argmax()))
        logits.append(last_logits(request, [tokens[position]], position))
    np.save(folder / "tokens.npy", np.array(tokens, np.int64))
    np.save(folder / "logits.npy", np.stack(logits))


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        if not Path(argument, "logits.npy").exists():
            record(Path(argument))
