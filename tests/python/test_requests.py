"""What a request's fields do, and how the server bears bad clients, signals and a lost device."""

import contextlib
import http.client
import json
import re
import socket
import threading
import time
from types import SimpleNamespace

import pydantic
import pytest
import uvicorn
from released_support import ALPHA, BETA, END, NOTE, call, events_in, scripted_model, serving

import nibble
from nibble.llm import protocol
from nibble.llm.engine import Engine, Sampling
from nibble.llm.server import Settings, make_app
from nibble.llm.text import Vocabulary

# The model answers from the prompt's last token, so the template ends with what a test wants to see.
TEMPLATE = (
    "{{ messages[-1].content }}{% if add_generation_prompt %}:{% endif %}{{ messages[-1].name }}"
    "{% for call in messages[-1].tool_calls %}{{ call.function.arguments.a }}{% endfor %}"
    "{% if enable_thinking is false %}<|end|>{% endif %}{{ reasoning_effort }}"
)
POST = b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\nContent-Length: 99\r\n\r\n"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It answers alpha, <|note|>, beta, gamma."""
    config = {"eos_token": "<|end|>", "chat_template": TEMPLATE}
    folder = tmp_path_factory.mktemp("requests")
    return scripted_model(folder, {ALPHA: NOTE, NOTE: BETA}, tokenizer_config=config, config={"n_positions": 10**7})


@pytest.fixture(scope="module")
def port(model):
    with serving(model) as server:
        yield server.port


@pytest.mark.parametrize(
    ("fields", "text", "reason"),
    [
        ({"stop": ["<|note|>"]}, "alpha", "stop"),
        ({"ignore_eos": True, "max_tokens": 6}, "alphabetagammaalpha", "length"),
        ({"ignore_eos": True, "stop": "<|end|>"}, "alphabetagamma", "stop"),
        ({"ignore_eos": True, "stop_token_ids": [END]}, "alphabetagamma", "stop"),
        ({"stop_token_ids": [BETA]}, "alpha", "stop"),
        ({"stop_token_ids": [BETA], "include_stop_str_in_output": True}, "alphabeta", "stop"),
        ({"stop": "et", "include_stop_str_in_output": True}, "alphabet", "stop"),
        ({"skip_special_tokens": False}, "alpha<|note|>betagamma", "stop"),
        ({"n_predict": 1}, "alpha", "length"),
        ({"n_predict": -1, "top_k": -1, "min_p": 0, "tool_choice": "none", "mirostat": 0}, "alphabetagamma", "stop"),
    ],
)
def test_fields_are_honoured(port, fields, text, reason):
    (choice,) = call(port, "/v1/completions", {"prompt": "a"} | fields)[1]["choices"]
    assert (choice["text"], choice["finish_reason"]) == (text, reason)


def test_llama_cpps_name_for_the_penalty():
    assert protocol.Request(repeat_penalty=2).sampling(Sampling()) == Sampling(repetition_penalty=2)


@pytest.mark.parametrize(
    ("fields", "message", "prompt_tokens"),
    [
        ({}, {}, 2),
        ({"chat_template_kwargs": {"enable_thinking": False}}, {}, 3),
        ({"add_generation_prompt": False}, {}, 1),
        ({"continue_final_message": True}, {"name": "left out"}, 1),
        ({"reasoning_effort": "low"}, {}, 5),
        ({}, {"name": "<|end|>"}, 9),
        ({}, {"tool_calls": [{"function": {"arguments": '{"a": 1234}'}}]}, 6),
    ],
)
def test_fields_reach_the_template(port, fields, message, prompt_tokens):
    body = {"messages": [{"role": "user", "content": "a"} | message]} | fields
    assert call(port, "/v1/chat/completions", body)[1]["usage"]["prompt_tokens"] == prompt_tokens


def test_other_fields_that_change_an_answer_are_refused_by_name(port):
    fields = {"echo": True, "min_new_tokens": 3, "typical_p": 0.5, "prompt_logprobs": 2, "mirostat": 2}
    fields |= {"grammar": "root", "guided_json": {}, "functions": [{}], "documents": [{"text": "a"}]}
    fields |= {"add_special_tokens": True, "truncate_prompt_tokens": 1, "chat_template": "a", "dry_multiplier": 0.8}
    for name, value in fields.items():
        status, reply = call(port, "/v1/chat/completions", {"messages": [{"role": "user"}], name: value})
        assert status == 400 and f"{name} is not supported" in reply["error"]["message"]
    body = {"messages": [{"role": "user"}], "chat_template_kwargs": {"messages": []}}
    assert "cannot set messages" in call(port, "/v1/chat/completions", body)[1]["error"]["message"]


def test_null_is_not_set(port):
    nulls = dict.fromkeys([*protocol.ChatRequest.model_fields, *protocol.UNSUPPORTED])
    message = dict.fromkeys(["name", "tool_calls", "audio", "function_call"]) | {"role": "user", "content": "a"}
    body = nulls | {"messages": [message], "stream": True, "stream_options": {"include_usage": None}}
    status, events = call(port, "/v1/chat/completions", body)
    assert status == 200
    assert "".join(event["choices"][0]["delta"].get("content", "") for event in events[:-1]) == "alphabetagamma"


def test_an_unknown_field_is_logged_once_as_text(model):
    with serving(model, "--no-request-log") as server:
        for names in ["odd\nname", "model", "n"], ["odd\nname"], range(5000):
            assert call(server.port, "/v1/completions", {"prompt": "a"} | dict.fromkeys(names, 1))[0] == 200
        server.terminate()
        lines = server.stderr.read().splitlines()
    assert [line.rpartition(" ")[2] for line in lines] == [r"'odd\nname'", *(f"'{number}'" for number in range(99))]


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": [None] * 9999},
        {"prompt": [[None] * 9999]},
        {"stop": [0] * 9999},
        {"stop_token_ids": [""] * 9999},
        {"messages": [0] * 9999},
        {"messages": [{"role": "user", "content": [0] * 9999}]},
        {"messages": [{"role": "user", "tool_calls": [0] * 9999}]},
        {"documents": [0] * 9999},
        {"messages": [{"role": "user"}] * 20000},
    ],
)
def test_a_long_list_is_refused_with_few_errors(fields):
    kind = protocol.CompletionRequest if "prompt" in fields else protocol.ChatRequest
    with pytest.raises(pydantic.ValidationError) as failure:
        kind.model_validate({"messages": [{"role": "user"}]} | fields)
    assert failure.value.error_count() <= 4


def test_a_request_that_never_ends_is_closed(model):
    health = b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"
    with serving(model, "--request-timeout", "1") as server, contextlib.ExitStack() as stack:

        def begin(data):
            client = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 60))
            client.sendall(data)
            return client

        clients = [begin(data) for data in (b"", POST[:30], POST + b"{", health + POST[:30], health + POST + b"{")]
        replies = [stack.enter_context(client.makefile("rb")).read() for client in clients]
        assert [(b" 200 OK" in reply, b"did not arrive within 1 s" in reply) for reply in replies] == [
            (False, False),
            *[(False, True)] * 2,
            *[(True, True)] * 2,
        ]
        dripping = begin(POST[:-2] + b"Slow: ")
        with pytest.raises(ConnectionError):
            for _ in range(600):
                dripping.sendall(b"a")
                time.sleep(0.1)

        # An answer may take longer.
        with contextlib.closing(endless(server.port, stream=True)) as connection:
            response, until = connection.getresponse(), time.monotonic() + 1.5
            while time.monotonic() < until:
                assert response.readline()
        server.terminate()
        assert "Traceback" not in server.stderr.read()


def endless(port, stream):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    body = json.dumps({"prompt": "a", "ignore_eos": True, "stream": stream})
    connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
    return connection


def test_sigterm_ends_every_answer_with_an_error(model):
    with serving(model, "--shutdown-timeout", "0.2") as server, contextlib.ExitStack() as stack:
        stack.enter_context(socket.create_connection(("127.0.0.1", server.port))).sendall(POST + b"{")
        clients = [stack.enter_context(contextlib.closing(endless(server.port, kind))) for kind in (True, True, False)]
        while call(server.port, "/health")[1]["requests"] < 3:
            time.sleep(0.01)
        server.terminate()
        for client in clients[:2]:
            *_, last, done = events_in(client.getresponse().read().decode())
            assert (last["error"]["code"], done) == ("shutting_down", "[DONE]")
        assert clients[2].getresponse().status == 503
        assert all(re.match("nibble-llm: POST /v1/completions ", line) for line in server.stderr)


class Flaky:
    """A model and its engine, whose requests end in `error` if `fails` picks their prompt."""

    def __init__(self, model):
        self.device, self.output, self._engine = model.device, model.output, model.create_engine()
        self.cancel, self.idle, self.batching = self._engine.cancel, self._engine.idle, self._engine.batching
        self.statistics = self._engine.statistics
        self.fails, self.error, self._doomed = lambda _: False, nibble.Error("cannot launch"), set()

    def create_engine(self, **_):
        return self

    def add(self, prompt, **options):
        if not self.fails(prompt):
            return self._engine.add(prompt, **options)
        self._doomed.add(request := self._engine.add(prompt, max_new_tokens=0))
        return request

    def step(self):
        failed = {"token": None, "end": "failed", "error": self.error}
        return [
            SimpleNamespace(request=event.request, **failed) if event.request in self._doomed else event
            for event in self._engine.step()
        ]


def test_health_tells_a_lost_device_from_a_failed_request(model):
    flaky = Flaky(nibble.Core().compile_model(model))
    engine = Engine(flaky, Vocabulary(model), 100)
    host = uvicorn.Server(uvicorn.Config(make_app(engine, Settings("m", Sampling(), None, 999)), log_level="warning"))
    listener = socket.create_server(("127.0.0.1", 0))
    port, thread = listener.getsockname()[1], threading.Thread(target=host.run, args=([listener],))
    thread.start()
    try:
        for flaky.fails, flaky.error, health in [
            (lambda prompt: len(prompt) > 1, nibble.Error("NaN"), 200),
            (lambda _: True, nibble.OutOfMemory("no room"), 200),
            (lambda _: True, nibble.Error("cannot launch"), 503),
        ]:
            status, reply = call(port, "/v1/completions", {"prompt": "ab"})
            assert (status, reply["error"]["message"]) == (500, str(flaky.error))
            while engine._stepping:  # The probe follows the failure.
                time.sleep(0.01)
            assert call(port, "/health")[0] == health
        assert call(port, "/health")[1]["error"]["message"] == "cannot launch"
        flaky.fails = lambda _: False
        assert any(call(port, "/health")[0] == 200 or time.sleep(0.1) for _ in range(600))
    finally:
        host.should_exit = True
        thread.join()
