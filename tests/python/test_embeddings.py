"""/v1/embeddings, on a model that looks each token's vector up in a table."""

import json

import numpy as np
import openai
import pytest
from released_support import PIECES, call, scripted_model, serving, spelled, write_ir

import nibble
from nibble.llm.embedder import Embedder
from nibble.llm.text import Vocabulary

TABLE = np.random.default_rng(1).normal(size=(len(PIECES), 6)).astype(np.float32)
TEXTS = ["a longer text than the others", "é", *(f"text {number} " * 9 for number in range(70))]


def unit(vector):
    return vector / np.linalg.norm(vector)


@pytest.fixture
def folder(tmp_path):
    scripted_model(tmp_path, tokenizer_config={"model_max_length": 90})
    layers = [
        ("Parameter", 'shape="?,?" element_type="i64"', [], "input_ids"),
        ("Parameter", 'shape="?,?" element_type="i64"', [], "attention_mask"),
        ("Const", f'element_type="f32" shape="{len(PIECES)},6" offset="4" size="{TABLE.nbytes}"', [], ""),
        ("Const", 'element_type="i32" shape="" offset="0" size="4"', [], ""),
        ("Gather", 'batch_dims="0"', [2, 0, 3], "last_hidden_state"),
        ("Result", "", [4], ""),
    ]
    write_ir(tmp_path / "openvino_model.xml", layers, bytes(4) + TABLE.tobytes())
    return tmp_path


def embed(client, texts, **fields):
    reply = client.embeddings.create(model="any", input=texts, **fields)
    assert [item.index for item in reply.data] == list(range(len(reply.data)))
    return np.array([item.embedding for item in reply.data])


def test_the_server_embeds_and_does_nothing_else(folder):
    with serving(folder) as server, openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key="a") as client:
        expected = [unit(TABLE[spelled(text)].mean(axis=0)) for text in TEXTS]
        np.testing.assert_allclose(embed(client, TEXTS), expected, atol=1e-6)
        np.testing.assert_allclose(embed(client, spelled("é"), encoding_format="float"), expected[1:2], atol=1e-6)
        np.testing.assert_allclose(embed(client, "é", dimensions=2), [unit(expected[1][:2])], atol=1e-6)
        cut = embed(client, "é" + "a" * 200, extra_body={"truncate_prompt_tokens": 2})
        np.testing.assert_allclose(cut, expected[1:2], atol=1e-6)
        assert client.embeddings.create(model="any", input=["a", "é"]).usage.prompt_tokens == 3
        for body, cause in [
            ({"input": ["a", ""]}, "input 1 is empty"),
            ({"input": []}, "empty"),
            ({"input": "a" * 91}, "91 tokens, and the model takes 90"),
            ({"input": [[1], [len(PIECES)]]}, "outside"),
            ({"input": ["a"] * 2049}, "2048"),
            ({"input": "a", "dimensions": 7}, "the model has 6"),
        ]:
            status, reply = call(server.port, "/v1/embeddings", body)
            assert status == 400 and cause in reply["error"]["message"]
        assert "only answers /v1/embeddings" in call(server.port, "/v1/completions", {})[1]["error"]["message"]
        assert call(server.port, "/tokenize", {"prompt": "é"})[1]["count"] == 2
        assert call(server.port, "/health") == (200, {"status": "ok", "requests": 0})


def test_the_folder_or_the_flag_sets_the_pooling(folder):
    model, texts = nibble.Core().compile_model(folder), [spelled("abc"), spelled("de")]
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false}')
    for flag, place in (None, 0), ("last", -1):
        vectors = Embedder(model, folder, Vocabulary(folder), 90, flag).embed(texts)
        np.testing.assert_allclose(vectors, [unit(TABLE[text[place]]) for text in texts], atol=1e-6)
    (folder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode_max_tokens": True}))
    with pytest.raises(nibble.Error, match="max_tokens"):
        Embedder(model, folder, Vocabulary(folder), 90)
