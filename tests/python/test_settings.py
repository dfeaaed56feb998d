"""A model's folder as publishers write it, and the command's arguments and input as users give them."""

import shlex

import pytest
from released_support import ALPHA, BETA, END, GAMMA, NOTE, START, TEMPLATE, spelled, tokenizer_description

import nibble
from nibble.llm.folder import FILES, locate
from nibble.llm.settings import AdjustedSampling, Sampling, context_length, recommended_sampling
from nibble.llm.text import Vocabulary


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"generation_config": {"stop_strings": ["beta"]}}, "alpha"),
        ({"generation_config": {"stop_strings": "tag"}}, "alphabe"),
        ({"generation_config": {"do_sample": True, "top_k": -1, "temperature": 0.01}}, "alphabetagamma"),
        ({"generation_config": {"eos_token_id": str(BETA)}}, "alpha"),
        ({"generation_config": {"eos_token_id": [None, float(GAMMA), -1]}}, "alphabeta"),
        ({"config": {"text_config": {"eos_token_id": [str(BETA)]}}}, "alpha"),
        ({"special_tokens_map": {"eos_token": {"content": "gamma"}}}, "alphabeta"),
        ({"generation_config": {"max_new_tokens": 2, "max_length": 3}}, "alphabeta"),
        ({"generation_config": {"max_length": 3}}, "alpha"),
        ({"generation_config": {"min_p": 0.1, "num_beams": 1, "suppress_tokens": None}}, "alphabetagamma"),
    ],
)
def test_settings_shape_the_answer(scripted, run_llm, files, expected):
    assert run_llm("generate", scripted(**files), "--raw", "Hi")[:2] == (0, expected + "\n")


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"generation_config": {"do_sample": True}}, Sampling(temperature=1, top_k=50)),
        ({"generation_config": {"do_sample": True, "top_k": 0, "top_p": None}}, Sampling(temperature=1)),
        ({"generation_config": {"do_sample": "true", "top_k": 20.0, "top_p": "0.5"}}, Sampling(None, 1, 20, 0.5)),
        ({"generation_config": {"do_sample": "false", "temperature": 0.7}}, Sampling()),
        ({"config": {"do_sample": True, "text_config": {"top_k": 3}}}, Sampling(temperature=1, top_k=3)),
        (
            {"generation_config": {"do_sample": True, "min_p": 0.5, "min_new_tokens": 2}},
            AdjustedSampling(None, 1, 50, min_p=0.5, min_new_tokens=2),
        ),
        ({"generation_config": {"presence_penalty": 1.5, "min_p": 0.5}}, AdjustedSampling(presence_penalty=1.5)),
        ({"config": {"do_sample": True}, "generation_config": {}}, Sampling()),
    ],
)
def test_recommended_sampling(scripted, files, expected):
    assert recommended_sampling(scripted(**files)) == expected


def test_context_length(scripted):
    for config, expected in [
        ({"max_position_embeddings": "77"}, 77),
        ({"n_positions": 77, "text_config": {"vocab_size": 1}}, 77),
        ({"max_position_embeddings": 5, "text_config": {"max_position_embeddings": 77.0}}, 77),
        ({"max_position_embeddings": -1}, 4096),
    ]:
        assert context_length(scripted(config=config)) == expected


def test_tokens_named_beside_the_tokenizer(scripted):
    description = tokenizer_description()
    description["added_tokens"][NOTE]["special"] = False
    config = {"chat_template": "{{ bos_token }}{{ messages[0].content }}{{ mark_token }}{{ eos_token }}"}
    config |= {"bos_token": None, "extra_special_tokens": {"mark_token": "<|note|>"}}
    named = {"bos_token": "<|start|>", "eos_token": {"content": "<|end|>"}}
    vocabulary = Vocabulary(scripted(tokenizer=description, tokenizer_config=config, special_tokens_map=named))
    assert vocabulary.encode_chat([{"content": "<|note|>"}]) == [START, *spelled("<|note|>"), NOTE, END]
    assert (vocabulary.end_tokens, vocabulary.decode([ALPHA, NOTE])) == ([END], "alpha")
    assert "special_tokens_map.json" in FILES

    config = {"eos_token": "<|note|>", "added_tokens_decoder": {}}
    assert Vocabulary(scripted(tokenizer_config=config, special_tokens_map=named)).end_tokens == [NOTE]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"eos_token_id": "end"}, "eos_token_id is 'end'"),
        ({"do_sample": True, "temperature": [1]}, "temperature is [1]"),
        ({"do_sample": True, "top_p": 7}, "top_p must be"),
    ],
)
def test_an_unusable_setting_is_named(scripted, run_llm, settings, cause):
    status, out, err = run_llm("generate", scripted(generation_config=settings), "Hi")
    assert (status, out) == (1, "") and cause in err


def test_flags_overrule_such_settings(scripted, run_llm):
    folder = scripted(generation_config={"do_sample": True, "top_p": 7})
    assert run_llm("generate", folder, "--top-p", "0.1", "--top-k", "-1", "Hi")[:2] == (0, "alphabetagamma\n")


@pytest.mark.parametrize(
    ("settings", "names"),
    [
        ({"do_sample": True, "top_k": 1, "typical_p": 0.1}, "typical_p"),
        ({"num_beams": 4, "suppress_tokens": [1], "typical_p": 0.1}, "num_beams and suppress_tokens"),
    ],
)
def test_an_unsupported_setting_gets_a_warning(scripted, run_llm, settings, names):
    status, out, err = run_llm("generate", scripted(generation_config=settings), "Hi")
    assert (status, out) == (0, "alphabetagamma\n") and f"generation_config.json sets {names}, which" in err


@pytest.mark.parametrize(
    ("flag", "value", "cause"),
    [
        ("--top-p", "7", "top_p"),
        ("--top-p", "1e-60", "top_p"),
        ("--temperature", "-1", "temperature"),
        ("--temperature", "nan", "temperature"),
        ("--temperature", "1e60", "temperature"),
        ("--repetition-penalty", "0", "repetition_penalty"),
        ("--min-p", "2", "min_p"),
        ("--frequency-penalty", "nan", "frequency_penalty"),
        ("--context", "1", "context length"),
        ("--max-request-bytes", "0", "--max-request-bytes"),
        ("--request-timeout", "0", "--request-timeout"),
        ("--api-key", "key\r", "API key"),
    ],
)
def test_a_server_that_could_answer_nobody_does_not_start(scripted, run_llm, monkeypatch, flag, value, cause):
    monkeypatch.setattr("nibble.llm.server.serve", lambda *_: pytest.fail("it started"))
    status, _, err = run_llm("serve", scripted(), flag, value)
    assert status == 1 and cause in err


def test_standard_input_as_windows_saves_it(scripted, run_llm, monkeypatch):
    prompts, folder = [], scripted(tokenizer_config={"eos_token": "<|end|>", "chat_template": TEMPLATE})
    monkeypatch.setattr(
        "nibble.llm.engine.Engine.submit", lambda _, job: (prompts.append(job.prompt), job.emit(nibble.Error()))
    )
    run_llm("generate", folder, "--raw", typed="\ufeffé\r\nb".encode())
    run_llm("chat", folder, typed="\ufeff/clear\r\né\r\n".encode())
    run_llm("generate", folder, "--special-tokens-in-messages", typed="\ufeff<|note|>".encode())
    start, rest = [START, *spelled("user:")], [END, START, *spelled("assistant:")]
    assert prompts == [spelled("é\nb"), [*start, *spelled("é"), *rest], [*start, NOTE, *rest]]
    status, _, err = run_llm("generate", folder, typed="a".encode("utf-16"))
    assert status == 1 and "standard input is not UTF-8" in err


def advice(model):
    with pytest.raises(nibble.Error) as refusal:
        locate(str(model))
    return str(refusal.value)


def test_another_file_beside_an_export_is_not_the_export(scripted):
    folder = scripted()
    for name, what in ("m.GGUF", "GGUF file"), ("m.onnx", "ONNX"), ("m.xml", "not named"), ("m.txt", "no part of"):
        (folder / name).touch()
        assert what in advice(folder / name) and f"give {folder} as MODEL" in advice(folder / name)
    assert f"give {folder} as MODEL" not in advice("models/absent.gguf") and "no such file" in advice(
        "models/absent.gguf"
    )


def test_a_checkpoint_gets_the_command_that_exports_it(tmp_path, monkeypatch):
    (folder := tmp_path / "my model").mkdir()
    (folder / "m.gguf").touch()
    assert "m.gguf is a GGUF file" in advice(folder) and "-m CHECKPOINT" in advice(folder)
    for name in "config.json", "model.safetensors":
        (folder / name).touch()
    options = ["--task", "text-generation-with-past", "--weight-format", "int4", "FOLDER"]
    for given in folder, folder / "model.safetensors":
        assert shlex.split(advice(given).rpartition(": ")[2]) == [
            "optimum-cli",
            "export",
            "openvino",
            "-m",
            str(folder),
            *options,
        ]
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: folder)
    assert "-m owner/name --task" in advice("owner/name")
    (folder / "openvino_model.xml").touch()
    assert f"give '{folder}' as MODEL" in advice(tmp_path)
