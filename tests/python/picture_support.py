"""A multimodal export that names a picture's colour: alpha for red, beta for green and gamma for blue."""

import base64
import io

import numpy as np
from PIL import Image
from released_support import ALPHA, BETA, GAMMA, PIECES, TOKEN, scripted_model, tokenizer_description, write_ir

PLACE, EDGE = "<image>", "<fake_token_around_image>"
# Like SmolVLM's own, it drops a content that is not a list of parts.
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}:{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% elif part.type == 'image' %}<image>{% endif %}"
    "{% endfor %}<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant:{% endif %}"
)
CONFIG = {
    "model_type": "idefics3",
    "max_position_embeddings": 200,
    "image_token_id": TOKEN["<|note|>"],
    "scale_factor": 2,
    "vision_config": {"patch_size": 2, "image_size": 8},
}
PROCESSOR = {
    "image_processor_type": "Idefics3ImageProcessor",
    "size": {"longest_edge": 16},
    "max_image_size": {"longest_edge": 8},
}


def write_export(folder, **files):
    size, tokenizer = len(PIECES), tokenizer_description()
    for old, new in ("<|note|>", PLACE), ("▁word", EDGE):
        tokenizer["model"]["vocab"][new] = tokenizer["model"]["vocab"].pop(old)
    note = tokenizer["added_tokens"].pop()
    tokenizer["added_tokens"] += [note | {"content": PLACE}, note | {"id": TOKEN["▁word"], "content": EDGE}]
    usual = {"tokenizer": tokenizer, "config": CONFIG, "preprocessor_config": PROCESSOR}
    usual["tokenizer_config"] = {"eos_token": "<|end|>", "chat_template": TEMPLATE}
    scripted_model(folder, **(usual | files))
    for path in folder.glob("openvino_model.*"):
        path.unlink()

    def write(part, layers, *constants):
        data = [np.asarray(constant) for constant in constants]
        start = [
            ("Const", f'element_type="{a.dtype.kind}32" shape="{str(a.shape)[1:-1].rstrip(",")}" {place}', [], "")
            for i, a in enumerate(data)
            for place in [f'offset="{sum(b.nbytes for b in data[:i])}" size="{a.nbytes}"']
        ]
        write_ir(folder / f"openvino_{part}_model.xml", start + layers, b"".join(a.tobytes() for a in data))

    def parameter(name, shape, kind):
        return "Parameter", f'shape="{shape}" element_type="{kind}"', [], name

    # Text adds a little to "!", and the logits are the sum of all rows so far.
    table = np.zeros((size, size), np.float32)
    table[:, TOKEN["<0x21>"]] = 0.001
    lookup = [parameter("input", "?,?", "i64"), ("Gather", 'batch_dims="0"', [0, 2, 1], "rows")]
    write("text_embeddings", [*lookup, ("Result", "", [3], "")], table, np.int32(0))
    language = [
        parameter("inputs_embeds", f"?,?,{size}", "f32"),
        ("CumSum", "", [2, 0], "logits"),
        ("Result", "", [3], ""),
        ("ReadValue", 'variable_id="v" variable_type="f32" variable_shape="1"', [1], ""),
        ("Assign", 'variable_id="v"', [5], ""),
    ]
    write("language", language, np.int32(1), np.float32([0]))
    vision = [
        parameter("pixel_values", "?,3,8,8", "f32"),
        parameter("patch_attention_mask", "?,4,4", "boolean"),
        parameter("patch_position_ids", "?,16", "i64"),
        ("ReduceMean", 'keep_dims="false"', [3, 0], ""),
        ("MatMul", "", [6, 1], ""),
        ("Multiply", "", [7, 2], "last_hidden_state"),
        ("Result", "", [8], ""),
    ]
    colours = np.eye(size, dtype=np.float32)[[ALPHA, BETA, GAMMA]]
    write("vision_embeddings", vision, np.int32([2, 3]), colours, np.ones((1, 4, 1), np.float32))
    return folder


def saved(picture, format="PNG", **options):
    picture = Image.new("RGB", (16, 8), picture) if isinstance(picture, str) else picture
    picture.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def part(data, **more):
    url = data if isinstance(data, str) else f"data:image/png;base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url, **more}}
