"""What evaluation harnesses and operators ask of the server: log probabilities, choices, tokens, metrics and logs."""

import contextlib
import http.client
import os
import re
import sys

import numpy as np
import openai
import pytest
from agent_support import Puppet, client_of
from prometheus_client.parser import text_string_to_metric_families
from released_support import ALPHA, BETA, END, GAMMA, call, serving, spelled

import nibble
from nibble.llm.engine import Engine
from nibble.llm.log import log
from nibble.llm.text import Vocabulary

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def model(language_model):
    return nibble.Core().compile_model(language_model, precision="f32")


@pytest.fixture(scope="module")
def running(model, language_model):
    engine = Puppet(model, Vocabulary(language_model), 200, 2, max_sequences=4, prefill_chunk=32)
    with contextlib.closing(engine), client_of(engine, api_key="key", cors_origins=["http://app.test"]) as client:
        yield client


@pytest.fixture
def client(running):
    running.engine.script = None
    return running


def log_softmax(model, tokens):
    count = len(tokens)
    inputs = {"input_ids": [tokens], "attention_mask": [[1] * count], "position_ids": [range(count)], "beam_idx": [0]}
    logits = model.create_infer_request().infer(inputs)[0][0].astype(np.float64)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def complete(client, prompt, **fields):
    return client.completions.create(model="tiny", prompt=prompt, **fields)


def test_echo_scores_each_prompt_even_when_it_is_cached(client, model):
    prompts = [list(range(300, 390)), list(range(300, 340)), [400]]
    for tokens in 1, 0:
        reply = complete(client, prompts, echo=True, logprobs=2, max_tokens=tokens)
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (131, 3 * tokens)
        for prompt, choice in zip(prompts, reply.choices, strict=True):
            found, expected = choice.logprobs, log_softmax(model, prompt)
            wanted = [*expected[range(len(prompt) - 1), prompt[1:]], *[expected[-1].max()] * tokens]
            assert found.token_logprobs[0] is found.top_logprobs[0] is None
            np.testing.assert_allclose(found.token_logprobs[1:], wanted, atol=1e-3)
            for top, row in zip(found.top_logprobs[1:], expected, strict=False):
                np.testing.assert_allclose(list(top.values())[:2], np.sort(row)[:-3:-1], atol=1e-3)
            assert found.tokens[: len(prompt)] == [f" w{token}" for token in prompt]
            assert all(map(choice.text.startswith, found.tokens[: len(prompt)], found.text_offset))


def test_echo_and_logprobs_in_a_stream_add_up_to_the_whole(client):
    client.engine.script, fields = "é!", {"echo": True, "logprobs": 0}
    whole = complete(client, "a<|start|>ü", **fields).choices[0]
    assert whole.text == "a<|start|>üé!"
    assert whole.logprobs.tokens == [
        "a",
        "<|start|>",
        *(rf"bytes:\x{byte:x}" for byte in "üé".encode()),
        "!",
        "<|end|>",
    ]
    assert whole.logprobs.text_offset == [0, 1, 10, 10, 11, 11, 12, 13]
    chunks = [chunk.choices[0] for chunk in complete(client, "a<|start|>ü", stream=True, **fields)]
    assert "".join(chunk.text for chunk in chunks) == whole.text
    for name, column in whole.logprobs:
        assert [entry for chunk in chunks if chunk.logprobs for entry in getattr(chunk.logprobs, name)] == column
    assert complete(client, "a", echo=True).choices[0].text == "aé!"


def test_a_chats_logprobs_spell_its_content(client, model):
    fields = {"model": "tiny", "messages": HI, "logprobs": True, "top_logprobs": 20}
    prompt = client.engine.vocabulary.encode_chat(HI)
    client.engine.script = "aé bc"
    for stop, content in (None, "aé bc"), (" b", "aé"):
        whole = client.chat.completions.create(stop=stop, **fields).choices[0]
        entries = whole.logprobs.content
        assert bytes(byte for entry in entries for byte in entry.bytes).decode() == whole.message.content == content
        expected = log_softmax(model, [*prompt, *content.encode()])[len(prompt) - 1 :]
        for entry, row in zip(entries, expected, strict=False):
            found = [entry.logprob, *(other.logprob for other in entry.top_logprobs)]
            np.testing.assert_allclose(found, [row[entry.bytes[0]], *np.sort(row)[:-21:-1]], atol=1e-3)
        chunks = [chunk.choices[0] for chunk in client.chat.completions.create(stop=stop, stream=True, **fields)]
        tokens = [entry.token for chunk in chunks if chunk.logprobs for entry in chunk.logprobs.content]
        assert tokens == [entry.token for entry in entries]


def test_choices_of_several_prompts(client):
    fields = {"max_tokens": 6, "temperature": 1.5, "extra_body": {"ignore_eos": True}}
    whole = complete(client, ["a", "bc", "def"], n=3, seed=5, **fields)
    alone = [
        complete(client, text, seed=5 + n, **fields).choices[0].text for text in ("a", "bc", "def") for n in range(3)
    ]
    assert [(choice.index, choice.text) for choice in whole.choices] == list(enumerate(alone)) and len(set(alone)) == 9
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (6, 54)
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = complete(client, ["a", "bc", "def"], n=3, seed=5, **streaming, **fields)
    for index, text in enumerate(alone):
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert ("".join(choice.text for choice in own), own[-1].finish_reason) == (text, "length")
    assert last.usage.total_tokens == 60
    with client.chat.completions.stream(model="tiny", messages=HI, n=2, **fields) as stream:
        assert [choice.message.role for choice in stream.until_done().current_completion_snapshot.choices] == [
            "assistant"
        ] * 2


def test_a_bad_prompt_among_several_leaves_nothing_running(client):
    with pytest.raises(openai.BadRequestError, match="context length"):
        complete(client, ["a", "b" * 200])
    assert client.engine.load == 0


def test_penalties_biases_and_least_lengths(scripted):
    # The script's token leads by 8.
    folder = scripted({ALPHA: ALPHA})
    engine = Engine(nibble.Core().compile_model(folder), Vocabulary(folder), 99)
    with contextlib.closing(engine), client_of(engine) as client:
        for fields, text in [
            ({"logit_bias": {ALPHA: -100, GAMMA: 1}}, "gamma"),
            ({"logit_bias": {BETA: 5}, "frequency_penalty": 2}, "alphaalphabetagamma"),
            ({"logit_bias": {BETA: 7}, "presence_penalty": 2}, "alphabetagamma"),
            ({"logit_bias": {BETA: 5}, "presence_penalty": 2}, "alpha" * 5),
            ({"logit_bias": {END: 100}, "min_tokens": 2}, "alpha" * 2),
            ({"stop": "alpha", "min_tokens": 3}, "alpha" * 3),
            ({"temperature": 8, "min_p": 0.5}, "alpha" * 5),
        ]:
            assert complete(client, [ALPHA], max_tokens=5, extra_body=fields).choices[0].text == text, fields


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"n": 129}, "128"),
        ({"prompt": ["a"] * 9, "n": 128}, "1152 choices"),
        ({"prompt": [1] * 2000, "n": 128, "echo": True, "logprobs": 20}, "in all"),
        ({"prompt": [-1], "echo": True}, "outside"),
        ({"logprobs": 21}, "20"),
        ({"logit_bias": {"1000": 1}}, "token 1000"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"logit_bias": {"1": 101}}, "100"),
        ({"logit_bias": dict.fromkeys(range(5000), 1)}, "4096"),
        ({"presence_penalty": 3}, "presence_penalty"),
        ({"min_p": 2}, "min_p"),
        ({"min_tokens": 3, "max_tokens": 2}, "min_tokens is 3"),
        ({"tools": [{}]}, "tools is not supported"),
    ],
)
def test_bad_fields_are_named(client, fields, cause):
    status, reply = call(client.port, "/v1/completions", {"prompt": "a"} | fields, "key")
    assert status == 400 and cause in reply["error"]["message"]


def test_tokenize(client):
    def post(path, **body):
        return call(client.port, path, body, "key")[1]

    assert post("/tokenize", prompt="é<|end|>").items() >= {"count": 3, "max_model_len": 200}.items()
    assert post("/tokenize", content="a")["tokens"] == [97]
    assert post("/detokenize", tokens=[0xC3, 0xA9, 257]) == {"prompt": "é<|end|>"}
    reply = client.chat.completions.create(model="tiny", messages=HI, max_tokens=1)
    assert post("/tokenize", messages=HI)["count"] == reply.usage.prompt_tokens
    assert "either" in post("/tokenize")["error"]["message"]
    assert "token 1000" in post("/detokenize", tokens=[1000])["error"]["message"]
    assert call(client.port, "/tokenizer_info", key="key")[1]["eos_token"] == "<|end|>"
    assert "feature-extraction" in post("/v1/embeddings", input="a")["error"]["message"]


def fetch(port, method, path, **headers):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request(method, path, headers={name.replace("_", "-"): value for name, value in headers.items()})
        response = connection.getresponse()
        return response.status, response.headers, response.read().decode()


def test_only_the_named_origins_may_call(client):
    asking = {"Access_Control_Request_Method": "POST", "Access_Control_Request_Headers": "authorization"}
    for origin, allowed in ("http://app.test", "http://app.test"), ("http://other.test", None):
        _, headers, _ = fetch(client.port, "OPTIONS", "/v1/completions", Origin=origin, **asking)
        assert headers["Access-Control-Allow-Origin"] == allowed
        status, headers, _ = fetch(client.port, "GET", "/metrics", Origin=origin)
        assert (status, headers["Access-Control-Allow-Origin"]) == (401, allowed)


def test_metrics_and_the_log_have_counts_and_no_text(scripted):
    with serving(scripted()) as server:
        call(server.port, "/v1/completions?secret", {"prompt": "secret", "n": 2, "user": "u"})
        call(server.port, "/v1/completions", {"prompt": "secret", "max_tokens": 1, "stream": True})
        call(server.port, "/v1/completions", {"prompt": ["secret", 1]})
        call(server.port, "/odd%0Apath")
        call(server.port, "/health")
        _, headers, text = fetch(server.port, "GET", "/metrics", Origin="http://app.test")
        server.terminate()
        lines = [line for line in server.stderr.read().splitlines() if "unknown request field" not in line]
    assert "Access-Control-Allow-Origin" not in headers and not re.search("secret|alpha|odd", text)
    families = text_string_to_metric_families(text)
    samples = {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}
    assert (
        samples.items()
        >= {
            ("nibble_requests_total", "/v1/completions", "200"): 2,
            ("nibble_requests_total", "other", "404"): 1,
            ("nibble_prompt_tokens_total",): 2 * len(spelled("secret")),
            ("nibble_completion_tokens_total",): 9,
            ("nibble_answers_total", "stop"): 2,
            ("nibble_time_to_first_token_seconds_count",): 3,
            ("nibble_requests_waiting",): 0,
        }.items()
    )
    assert [re.sub(r"=?\d+\.\d+s|=cmpl-\w+| cached_tokens=\d", "", line) for line in lines] == [
        "nibble-llm: POST /v1/completions 200  prompt_tokens=6 completion_tokens=8 first_token finish=stop id",
        "nibble-llm: POST /v1/completions 200  prompt_tokens=6 completion_tokens=1 first_token finish=length id",
        "nibble-llm: POST /v1/completions 400 ",
        "nibble-llm: GET /odd%0Apath 404 ",
    ]


def test_a_log_that_nobody_reads_holds_nothing_up(monkeypatch):
    reading, writing = os.pipe()
    with open(reading, "rb", 0) as reader, open(writing, "w") as writer:
        monkeypatch.setattr(sys, "stderr", writer)
        for _ in range(20000):
            log("a" * 100)
        written = reader.read(1 << 22).count(b"\n")
        log("b")
        assert reader.read(999).decode().startswith(f"nibble-llm: {20000 - written} lines were left out")
