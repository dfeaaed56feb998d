import shutil
import subprocess
import wave

import numpy as np
import pytest
import torch
import transformers
from optimum.intel import (
    OVModelForCausalLM,
    OVModelForFeatureExtraction,
    OVModelForSpeechSeq2Seq,
    OVModelForVisualCausalLM,
)
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

import nibble
from nibble.optimum import from_pretrained


def error_of(found, wanted):
    return float(torch.linalg.norm(found - wanted) / torch.linalg.norm(wanted))


def test_the_guard_of_these_tests_bites(export, without_openvino):
    with without_openvino(), pytest.raises(pytest.fail.Exception, match="compile_model"):
        OVModelForCausalLM.from_pretrained(export("qwen2-asym"))


def test_beam_search_and_pipeline(export, oracle, without_openvino):
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(1000)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", padding_side="left")
    batch = tokenizer(["w5 w6 w7 w8", "w9 w10"], padding=True, return_tensors="pt", return_token_type_ids=False)

    def results(model):
        beams = model.generate(**batch, num_beams=2, max_new_tokens=6, output_scores=True, return_dict_in_generate=True)
        generate = transformers.pipeline("text-generation", model, tokenizer=tokenizer)
        return beams, generate("w5 w6 w7 w8", max_new_tokens=5, do_sample=False)

    wanted, wanted_text = results(oracle(OVModelForCausalLM, export("qwen2-asym")))
    with without_openvino():
        model = from_pretrained(OVModelForCausalLM, export("qwen2-asym"), precision="f32")
        # The library compiles again after this.
        model.clear_requests()
        beams, text = results(model)
    assert type(model) is OVModelForCausalLM
    assert (beams.sequences.tolist(), text) == (wanted.sequences.tolist(), wanted_text)
    assert error_of(beams.sequences_scores, wanted.sequences_scores) < 1e-5


def test_sentence_embeddings(export, oracle, without_openvino):
    folder = export("minilm-fp16")
    texts = ["A cat sleeps on the sofa.", "A kitten is napping.", "Interest rates rose."]
    batch = transformers.AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="pt")

    def embed(model):
        return torch.nn.functional.normalize((model(**batch)[0] * batch["attention_mask"][..., None]).sum(1))

    wanted = embed(oracle(OVModelForFeatureExtraction, folder))
    with without_openvino():
        vectors = embed(from_pretrained(OVModelForFeatureExtraction, folder, precision="f32"))
    assert error_of(vectors, wanted) < 1e-5
    assert vectors[0] @ vectors[1] > vectors[0] @ vectors[2] + 0.3


def test_what_cannot_work_is_refused(export):
    folder = export("qwen2-asym")
    for arguments, options, cause in [
        ([transformers.AutoModel, folder], {}, "not one of optimum-intel's"),
        ([OVModelForCausalLM, folder, "NPU"], {}, "NPU"),
        ([OVModelForCausalLM, folder], {"model_kwargs": {"compile_only": True}}, "compile_only"),
        ([OVModelForCausalLM, folder], {"precison": "f32"}, "no option 'precison'"),
    ]:
        with pytest.raises(nibble.Error, match=cause):
            from_pretrained(*arguments, **options)


def test_whisper_hears_a_sentence(export, oracle, without_openvino, tmp_path):
    folder, sentence = export("whisper-fp16"), "The quick brown fox jumps over the lazy dog."
    if not shutil.which("flite"):
        pytest.skip("install flite, which speaks the sentence")
    subprocess.run(["flite", "-voice", "slt", "-t", sentence, "-o", tmp_path / "said.wav"], check=True)
    with wave.open(str(tmp_path / "said.wav")) as sound:
        samples = np.frombuffer(sound.readframes(sound.getnframes()), "<i2") / np.float32(32768)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    inputs = dict(processor(samples, sampling_rate=16000, return_tensors="pt"), language="en")
    wanted = oracle(OVModelForSpeechSeq2Seq, folder).generate(**inputs)
    with without_openvino():
        tokens = from_pretrained(OVModelForSpeechSeq2Seq, folder).generate(**inputs)
    assert tokens.tolist() == wanted.tolist()
    # So small a model mishears a word or two of this voice.
    assert "over the lazy dog" in processor.decode(tokens[0])


def test_smolvlm_sees_a_colour(export, without_openvino):
    folder = export("smolvlm-int8")
    processor = transformers.AutoProcessor.from_pretrained(folder, do_image_splitting=False)
    content = [{"type": "image"}, {"type": "text", "text": "What colour is this? Answer in one word."}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = processor(text=text, images=[Image.new("RGB", (64, 64), "blue")], return_tensors="pt")
    with without_openvino():
        tokens = from_pretrained(OVModelForVisualCausalLM, folder).generate(**inputs, max_new_tokens=3)
    assert "blue" in processor.decode(tokens[0, inputs["input_ids"].shape[1] :]).lower()


def test_gemma3_sees_a_picture_both_ways(export, oracle, without_openvino):
    folder = export("gemma3_vision-asym")
    ids = torch.tensor([[2, 5, 997, 999, 999, 999, 999, 998, 6]])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "token_type_ids": (ids == 999).long()}
    inputs["pixel_values"] = torch.rand(1, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    wanted = oracle(OVModelForVisualCausalLM, folder)(**inputs).logits
    with without_openvino():
        logits = from_pretrained(OVModelForVisualCausalLM, folder, precision="f32")(**inputs).logits
    assert error_of(logits, wanted) < 1e-5
