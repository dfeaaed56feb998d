"""nibble-llm's pictures and perplexity, against transformers' processors and optimum-intel's models."""

import json
import shutil

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from optimum.intel import OVModelForCausalLM, OVModelForVisualCausalLM
from picture_support import part, saved, write_export
from PIL import Image, ImageDraw
from released_support import call, llm, serving

import nibble
from nibble.llm import perplexity
from nibble.llm.template import PICTURE
from nibble.llm.text import Vocabulary
from nibble.llm.vision import Picture, PictureOptions, Vision


def noise(width, height):
    return Image.fromarray(np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8))


def vision_of(folder, compile=lambda path: nibble.Core().compile_model(path, precision="f32")):
    return Vision(folder, Vocabulary(folder), 4096, compile, PictureOptions())


def logprobs_of(logits, tokens):
    """Of each token but the first."""
    return torch.log_softmax(logits[0, :-1].double(), -1).gather(1, torch.tensor(tokens[1:])[:, None])[:, 0].numpy()


def expect_as_oracle(folder, reference, tokens, embeddings=(), **inputs):
    """The prompt's log probabilities, in chunks, and those of an answer."""
    generator = nibble.Core().compile_model(folder, precision="f32").create_generator()
    options = {"max_new_tokens": 4, "prefill_chunk": 16, "logprobs": 0, "prompt_logprobs": 0}
    answer = generator.generate(tokens, embeddings=embeddings, **options)
    ids = torch.tensor([tokens + answer.tokens])
    if "token_type_ids" in inputs:
        inputs["token_type_ids"] = torch.nn.functional.pad(inputs["token_type_ids"], (0, len(answer.tokens)))
    logits = reference(input_ids=ids, attention_mask=torch.ones_like(ids), **inputs).logits
    found = [score.logprob for score in answer.prompt_logprobs + answer.logprobs]
    assert np.abs(found - logprobs_of(logits, tokens + answer.tokens)).max() < 1e-4


def test_tiles_and_tokens_are_those_of_transformers(tmp_path):
    folder, tiles = write_export(tmp_path), []

    def vision_model(inputs):
        tiles.append(inputs["pixel_values"][0])
        assert inputs["patch_position_ids"].tolist() == [list(range(16))]
        return [np.zeros((1, 4, 265))]

    vocabulary, vision = Vocabulary(folder), vision_of(folder, lambda _: vision_model)
    images = transformers.AutoImageProcessor.from_pretrained(folder, use_fast=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=4)
    for size, detail in ((40, 30), "high"), ((9, 30), "high"), ((3, 1), "high"), ((40, 30), "low"):
        tiles.clear()
        tokens, _ = vision.show(vocabulary.encode("a<image>b"), [Picture("", saved(noise(*size)), detail)])
        options = {"do_image_splitting": detail == "high", "input_data_format": "channels_last"}
        wanted = processor(text="a<image>b", images=[noise(*size)], return_tensors="np", **options)
        assert tokens == wanted["input_ids"][0].tolist()
        assert np.array_equal(tiles, wanted["pixel_values"][0])


def test_perplexity_is_openvinos(export, oracle):
    folder = export("qwen2-asym")
    windows = np.random.default_rng(0).integers(0, 1000, (2, 32)).tolist()
    reference = oracle(OVModelForCausalLM, folder)
    wanted = [logprobs_of(reference(input_ids=torch.tensor([window])).logits, window) for window in windows]
    found = perplexity.measure(nibble.Core().compile_model(folder, precision="f32"), windows, 16, lambda *_: None)
    assert found.value == pytest.approx(np.exp(-np.mean(wanted)), rel=1e-5)


def test_gemma3_reads_text_in_shared_steps(export, oracle):
    folder = export("gemma3_vision-asym")
    assert "take turns" not in nibble.Core().compile_model(folder).create_engine().batching()
    expect_as_oracle(folder, oracle(OVModelForVisualCausalLM, folder), list(range(5, 45)))


def with_files(source, folder, **files):
    """A copy of an export, with these JSON files added or amended."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    for name, settings in files.items():
        path = folder / f"{name}.json"
        path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))


def write_gemma_tokenizer(folder):
    marks = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    # As in Gemma's own vocabulary, each run of line breaks is one token.
    words = [f"w{i}" for i in range(992)] + ["\n" * count for count in range(1, 6)] + list(marks.values())
    library = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "w0"))
    library.pre_tokenizer = tokenizers.pre_tokenizers.Split(" ", "removed")
    library.add_tokens(words[992:997])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=library, extra_special_tokens=marks)
    tokenizer.chat_template = (
        "{{ 'w5\\n' }}{% for part in messages[0].content %}"
        "{{ '<start_of_image>' if part.type == 'image' else part.text }}{% endfor %}"
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def test_gemma3_sees_pictures(export, oracle, tmp_path):
    settings = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 32, "width": 32}}
    with_files(export("gemma3_vision-asym"), tmp_path, preprocessor_config=settings)
    tokenizer = write_gemma_tokenizer(tmp_path)
    images = transformers.AutoImageProcessor.from_pretrained(tmp_path, use_fast=False)

    # Chunks of 16 tokens would end inside a picture.
    text = "w5 " * 12 + "\n<start_of_image><start_of_image>w6 w7<start_of_image>\nw8"
    pictures = [noise(50, 40), noise(20, 60), noise(32, 32)]
    shown = [Picture("", saved(picture)) for picture in pictures]
    tokens, embeddings = vision_of(tmp_path).show(Vocabulary(tmp_path).encode(text), shown)
    processor = transformers.Gemma3Processor(images, tokenizer, image_seq_length=4)
    wanted = processor(text=text, images=pictures, return_tensors="pt")
    assert tokens == wanted["input_ids"][0].tolist()
    inputs = {name: wanted[name] for name in ("pixel_values", "token_type_ids")}
    expect_as_oracle(tmp_path, reference := oracle(OVModelForVisualCausalLM, tmp_path), tokens, embeddings, **inputs)

    pictures[0].save(path := tmp_path / "first.png")
    status, out, err = llm("generate", tmp_path, "--image", path, "w6", "--max-new-tokens", "1", "--precision", "f32")
    logits = reference(**processor(text="w5\n<start_of_image>w6", images=pictures[:1], return_tensors="pt")).logits
    assert (status, out.strip()) == (0, tokenizer.decode(logits[0, -1].argmax())), err


@pytest.mark.parametrize("name", ["gemma4-asym", "gemma4_moe-asym"])
def test_gemma4_sees_pictures(export, oracle, tmp_path, name):
    pytest.importorskip("transformers", minversion="5.5")
    settings = {"image_processor_type": "Gemma4ImageProcessor", "max_soft_tokens": 140}
    with_files(export(name), tmp_path, preprocessor_config=settings, config={"boi_token_id": 995, "eoi_token_id": 996})
    write_gemma_tokenizer(tmp_path)
    vision, images = vision_of(tmp_path), transformers.AutoImageProcessor.from_pretrained(tmp_path, backend="pil")
    picture = noise(160, 100)
    tokens, embeddings = vision.show([5, 6, 999, 7], [Picture("", saved(picture), "low")])
    processed = images([picture], max_soft_tokens=70, return_tensors="pt")
    assert tokens == [5, 6, 995, *[999] * processed.pop("num_soft_tokens_per_image")[0], 996, 7]
    types = (torch.tensor([tokens]) == 999).long()
    reference = oracle(OVModelForVisualCausalLM, tmp_path)
    expect_as_oracle(tmp_path, reference, tokens, embeddings, token_type_ids=types, **processed)
    assert len(vision.show([999], [Picture("", saved(picture))])[0]) > 100


def test_qwen35_sees_pictures(export, oracle, tmp_path):
    pytest.importorskip("transformers", minversion="5.2")
    settings = {"patch_size": 16, "size": {"shortest_edge": 1024, "longest_edge": 1 << 24}}
    settings["image_processor_type"] = "Qwen2VLImageProcessorFast"
    with_files(export("qwen3_5-asym"), tmp_path, preprocessor_config=settings)
    pictures = [noise(160, 100), noise(60, 130)]
    prompt = [5, 6, 998, 996, 999, 7, 998, 996, 999, 8, 9]
    tokens, embeddings = vision_of(tmp_path).show(prompt, [Picture("", saved(picture)) for picture in pictures])
    processed = transformers.AutoImageProcessor.from_pretrained(tmp_path, use_fast=False)(pictures, return_tensors="pt")
    reference = oracle(OVModelForVisualCausalLM, tmp_path)
    wanted = reference.get_vision_embeddings(processed["pixel_values"], processed["image_grid_thw"])
    assert np.linalg.norm(np.vstack([given.rows for given in embeddings]) - wanted) < 1e-5 * np.linalg.norm(wanted)
    expect_as_oracle(tmp_path, reference, tokens, embeddings, **processed)
    expect_as_oracle(tmp_path, reference, list(range(5, 45)))


def test_smolvlm_reads_a_sign(export, tmp_path):
    folder, question = export("smolvlm-int8"), "What is written here?"
    sign = Image.new("RGB", (320, 240), "white")
    ImageDraw.Draw(sign).text((160, 120), "OPEN", "black", anchor="mm", font_size=90)
    (exif := Image.Exif())[0x112] = 3
    (tmp_path / "sign.jpg").write_bytes(data := saved(sign.rotate(180), "JPEG", exif=exif))
    options = ["--image-detail", "low", "--max-new-tokens", "8"]
    status, out, err = llm("generate", folder, "--image", tmp_path / "sign.jpg", question, *options)
    assert status == 0 and "open" in out.lower(), (out, err)

    asked = {"messages": [{"role": "user", "content": [part(data), {"type": "text", "text": question}]}]}
    with serving(folder, *options, "--max-sequences", "1") as server:
        first, second = (call(server.port, "/v1/chat/completions", asked)[1] for _ in range(2))
    assert first["choices"][0]["message"]["content"].strip() == out.strip()
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] == second["usage"]["prompt_tokens"] - 1


def test_smolvlm_gets_the_prompt_of_its_processor(export):
    folder, picture = export("smolvlm-int8"), noise(300, 200)
    prompt = Vocabulary(folder).encode_chat([{"role": "user", "content": f"See {PICTURE} and say."}])
    tokens, _ = vision_of(folder, lambda _: lambda _: [np.zeros((64, 576))]).show(prompt, [Picture("", saved(picture))])
    processor = transformers.AutoProcessor.from_pretrained(folder, use_fast=False)
    content = [{"type": "text", "text": "See "}, {"type": "image"}, {"type": "text", "text": " and say."}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    assert tokens == processor(text=text, images=[picture])["input_ids"][0]
