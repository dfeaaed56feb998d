"""Speculative decoding, from the package, the command and the server."""

import json
import queue

import pytest
from agent_support import client_of

import nibble
from nibble.llm.engine import Engine, Job, Sampling, Summary
from nibble.llm.text import Vocabulary


@pytest.fixture(scope="module")
def model(language_model):
    return nibble.Core().compile_model(language_model, precision="f32")


def test_a_generator_takes_fewer_steps_for_the_same_tokens(model):
    options = {"max_new_tokens": 17, "logit_bias": {5: 99}}
    plain = model.create_generator().generate([5, 5, 5], **options)
    for draft in "lookup", model:
        answer = model.create_generator(draft=draft, draft_tokens=3).generate([5, 5, 5], **options)
        assert (answer.tokens, answer.steps, answer.accepted_tokens, plain.steps) == (plain.tokens, 5, 12, 17)
    with pytest.raises(nibble.Error, match="lokup"):
        model.create_engine(draft="lokup")


def test_a_stop_string_within_a_draft_is_the_jobs_last_news(model, language_model):
    engine = Engine(model, Vocabulary(language_model), 100, draft=model, draft_tokens=7)
    events = queue.SimpleQueue()
    engine.submit(Job([1], Sampling(20).but(logit_bias={ord("a"): 99}), ["aaa"], events.put, logprobs=0))
    while not isinstance(summary := events.get(timeout=60), Summary):
        assert summary == ""
    engine.close()
    assert (summary.reason, len(summary.times), events.empty()) == ("stop", 3, True)

    with client_of(Engine(model, Vocabulary(language_model), 100, draft=model, draft_tokens=7)) as client:
        schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": ["yes", "no"]}}}
        reply = client.completions.create(model="", prompt="```", extra_body={"response_format": schema})
        assert json.loads(reply.choices[0].text) in ("yes", "no")


def test_the_command_drafts(run_llm, language_model, scripted):
    command = "generate", language_model, "--precision", "f32", "--max-new-tokens", 12, "Hello"
    status, expected, _ = run_llm(*command)
    for draft in "lookup", language_model:
        assert run_llm(*command, "--draft", draft, "--draft-tokens", 3)[:2] == (status, expected)
    status, _, message = run_llm(*command, "--draft", scripted())
    assert status == 1 and "another tokenizer" in message
