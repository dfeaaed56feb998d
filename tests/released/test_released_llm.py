"""Programs written against commit 1ee4476's nibble.llm, nibble-llm's flags and the server's routes.

Never edit this file to follow a change: if it fails, the change broke a promise to users.
"""

import contextlib
import dataclasses
import os
import queue
import threading
import time

import pytest
import uvicorn
from released_support import ALPHA, BETA, END, GAMMA, START, TEMPLATE, call, llm, scripted_model, serving, spelled

import nibble
from nibble.llm import cli, engine, folder, guard, protocol, server, template, terminal, text

HI = [{"role": "user", "content": "Hi"}]
HI_TOKENS = [START, *spelled("user:Hi"), END, START, *spelled("assistant:")]
COMMON_FLAGS = ["--device", "", "--precision", "f32", "--context", "100", "--temperature", "0.5", "--top-k", "1"]
COMMON_FLAGS += ["--top-p", "0.9", "--repetition-penalty", "1.01", "--seed", "1"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sampling = {"do_sample": True, "temperature": 0.25, "top_k": 1, "top_p": 0.5, "repetition_penalty": 1.25}
    return scripted_model(tmp_path_factory.mktemp("released") / "scripted", generation_config=sampling)


@pytest.fixture(scope="module")
def running(model):
    compiled, vocabulary = nibble.Core().compile_model(model), text.Vocabulary(model)
    with contextlib.closing(engine.Engine(model=compiled, vocabulary=vocabulary, context=100, queue_limit=1)) as made:
        yield made


@pytest.fixture(scope="module")
def port(model):
    limits = ["--max-queue", "4", "--max-request-bytes", "2000", "--max-new-tokens", "9"]
    with serving(model, "--host", "127.0.0.1", "--api-key", "key", *limits, *COMMON_FLAGS) as process:
        yield process.port


def has(found, wanted):
    """A reply may gain fields."""
    if isinstance(wanted, dict):
        return all(name in found and has(found[name], value) for name, value in wanted.items())
    if isinstance(wanted, list):
        return len(found) == len(wanted) and all(map(has, found, wanted))
    return isinstance(found, wanted) if isinstance(wanted, type) else found == wanted


def test_folder_and_settings(model, monkeypatch):
    for name in "", "openvino_model.xml", "openvino_model.bin":
        assert folder.locate(model=str(model / name)) == model
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: str(model))
    assert folder.locate("owner/name") == folder.download(model="owner/name") == model
    assert "openvino_model.xml" in folder.FILES and "200" in folder.read_text(path=model / "config.json")
    assert folder.read_settings(path=model / "config.json") == {"max_position_embeddings": 200}
    assert (engine.context_length(folder=model), engine.DEFAULT_CONTEXT) == (200, 4096)
    assert engine.recommended_sampling(folder=model) == engine.Sampling(None, 0.25, 1, 0.5, 1.25, None)
    assert dataclasses.asdict(engine.Sampling(seed=1).but(top_k=2, seed=None)) == dict(
        max_new_tokens=None, temperature=0, top_k=2, top_p=1, repetition_penalty=1, seed=1
    )


def test_text(model):
    assert template.find_template(folder=model) == TEMPLATE
    rendered = template.ChatTemplate(source=TEMPLATE, special_tokens={"eos_token": "."}).render(messages=HI)
    assert rendered == "<|start|>user:Hi.<|start|>assistant:"
    assert text.load_tokenizer(path=model / "tokenizer.json").token_to_id("alpha") == ALPHA
    vocabulary = text.Vocabulary(folder=model)
    assert vocabulary.end_tokens == [END] and isinstance(vocabulary.template, template.ChatTemplate)
    assert vocabulary.encode(text="a<|end|>", add_special_tokens=False) == [*spelled("a"), END]
    assert vocabulary.encode_chat(messages=HI) == HI_TOKENS
    assert vocabulary.decode(tokens=[ALPHA, END, BETA]) == "alphabeta"
    stream = text.TextStream(vocabulary=vocabulary, before=HI_TOKENS, stops=["tag"])
    assert [stream.push(token=token) for token in (ALPHA, BETA, GAMMA)] == ["alpha", "be", ""]
    assert (stream.stopped, stream.finish()) == (True, "")


def test_engine(running):
    events, may_go_on = queue.SimpleQueue(), threading.Event()
    assert (running.context, running.vocabulary.end_tokens, running.load) == (100, [END], 0) and running.device
    job = engine.Job(prompt=[9], sampling=engine.Sampling(), stops=["gamma"], emit=events.put)
    running.submit(job=job)
    said = ""
    while isinstance(event := events.get(timeout=120), str):
        said += event
    assert isinstance(event, engine.Summary) and not job.cancelled and isinstance(job.answering, bool)
    assert (said, event.reason, event.prompt_tokens, event.reused_tokens, len(event.times)) == (
        "alphabeta",
        "stop",
        1,
        0,
        3,
    )
    with pytest.raises(engine.PromptTooLong):
        running.submit(engine.Job([9] * 100, engine.Sampling(), (), events.put))

    def held(event):
        may_go_on.wait(120) if isinstance(event, str) else events.put(event)

    jobs = []
    with pytest.raises(engine.QueueFull):
        for _ in range(10000):
            running.submit(job := engine.Job([9], engine.Sampling(), (), held))
            jobs.append(job)
    for job in jobs:
        running.cancel(job=job)
    may_go_on.set()
    assert {events.get(timeout=120).reason for _ in jobs} == {"cancelled"}
    assert issubclass(engine.QueueFull, nibble.Error) and issubclass(engine.PromptTooLong, nibble.Error)


def test_terminal(running, capsys, monkeypatch):
    said, summary = terminal.answer(engine=running, prompt=[9], sampling=engine.Sampling(max_new_tokens=2))
    assert (said, summary.reason) == ("alphabeta", "length")
    assert terminal.closing_line(summary=summary, device="D").startswith("2 tokens on D: time to first token")
    lines = iter(["Hi", "/exit"])
    monkeypatch.setattr("builtins.input", lambda _: next(lines))
    terminal.chat(engine=running, start=[], sampling=engine.Sampling())
    terminal.ProgressBars()(stage="Stage", done=1, total=1)
    printed = capsys.readouterr()
    assert printed.out == "alphabeta\nalphabetagamma\n" and "Stage..." in printed.err


def test_protocol():
    request = protocol.ChatRequest(
        messages=[protocol.ChatMessage(role="developer", content=[protocol.TextPart(type="text", text="a")])],
        stop="b",
        top_k=3,
        max_tokens=4,
        stream_options=protocol.StreamOptions(include_usage=True),
    )
    assert isinstance(request, protocol.Request) and request.stops == ["b"]
    assert request.messages[0].for_template() == {"role": "system", "content": "a"}
    assert request.sampling(defaults=engine.Sampling(seed=1)) == engine.Sampling(max_new_tokens=4, top_k=3, seed=1)
    assert protocol.CompletionRequest(prompt=[1, 2]).prompt == [1, 2]
    summary = engine.Summary(reason="length", prompt_tokens=2, reused_tokens=1, times=[0.1])
    reply = protocol.Reply(model="m", chat=False)
    assert reply.whole(text="a", summary=summary)["usage"] == protocol.usage(summary=summary)
    assert reply.usage_chunk(summary=summary)["usage"]["total_tokens"] == 3
    assert has(reply.chunk(text="a", summary=summary, first=False), {"choices": [{"finish_reason": "length"}]})
    assert has(protocol.failure(message="m", code="c", status=500), {"error": {"message": "m", "type": "server_error"}})
    assert guard.refusal(status=401, message="m", code="c", headers={"A": "b"}).headers["A"] == "b"
    assert guard.Guard(app=None, api_key="key", most_bytes=9).most_bytes == 9
    assert server.event_line(body={}) == "data: {}\n\n"


def test_the_app_runs_in_another_server(running):
    settings = server.Settings(model_name="m", sampling=engine.Sampling(), api_key=None, max_request_bytes=999)
    host = uvicorn.Server(uvicorn.Config(server.make_app(engine=running, settings=settings), "127.0.0.1", 0))
    thread = threading.Thread(target=host.run)
    thread.start()
    try:
        while thread.is_alive() and not host.started:
            time.sleep(0.01)
        port = host.servers[0].sockets[0].getsockname()[1]
        assert call(port, "/v1/completions", {"prompt": "a"})[1]["choices"][0]["text"] == "alphabetagamma"
        with pytest.raises(nibble.Error, match="cannot listen"):
            server.serve(engine=running, settings=settings, host="127.0.0.1", port=port)
    finally:
        host.should_exit = True
        thread.join()


def test_the_command_as_functions(model, capsys, monkeypatch):
    args = cli.make_parser().parse_args(["serve", "m"])
    assert (args.host, args.port, args.max_queue, args.max_request_bytes) == ("127.0.0.1", 8000, 32, 1 << 20)
    assert cli.run(args=cli.make_parser().parse_args(["generate", str(model), "Hi"])) == 0
    monkeypatch.setattr("sys.argv", ["nibble-llm", "generate", str(model), "-d", "", "-p", "Hi"])
    assert (cli.main(), cli.count(text="3"), cli.INTERRUPTED) == (0, 3, 130)
    assert capsys.readouterr().out == "alphabetagamma\n" * 2


def test_flags(model, tmp_path):
    assert llm("--version")[:2] == (0, nibble.__version__ + "\n")
    flags = [*COMMON_FLAGS, "--system", "Be brief", "--max-new-tokens", "2"]
    status, out, err = llm("generate", model, *flags, "--cache-dir", tmp_path, "--prompt", "Hi")
    assert (status, out) == (0, "alphabeta\n") and "2 tokens on" in err and "tokens/s" in err
    assert llm("generate", model, "--raw", typed=b"Hi")[:2] == (0, "alphabetagamma\n")
    assert llm("chat", model, *flags, typed=b"Hi\n/clear\nHi\n/exit\nHi\n")[:2] == (0, "alphabeta\n" * 2)
    assert (llm("generate", tmp_path / "none", "Hi")[0], llm("generate", model, "--none")[0]) == (1, 2)


def test_health_and_models(port, model):
    assert has(list(call(port, "/health")), [200, {"status": "ok", "requests": 0}])
    card = {"id": "scripted", "object": "model", "created": int, "owned_by": "nibble"}
    assert has(list(call(port, "/v1/models", key="key")), [200, {"object": "list", "data": [card]}])
    assert has(list(call(port, "/v1/models/scripted", key="key")), [200, card])
    with serving(model, env=os.environ | {"NIBBLE_API_KEY": "other"}) as process:
        assert [call(process.port, "/v1/models", key=key)[0] for key in (None, "other")] == [401, 200]


FIELDS = {
    "model": "any",
    "temperature": 0.1,
    "top_p": 0,
    "top_k": 2,
    "repetition_penalty": 1.1,
    "seed": -1,
    "user": "u",
}
FIELDS |= {"n": 1, "best_of": 1, "presence_penalty": 0, "frequency_penalty": 0.0, "logit_bias": {}, "logprobs": False}
FIELDS |= {"echo": False, "suffix": "", "tools": [], "functions": [], "response_format": {"type": "text"}, "stop": None}
HEAD = {"id": str, "created": int, "model": "scripted"}


def usage(prompt, answer):
    counts = {"prompt_tokens": prompt, "completion_tokens": answer, "total_tokens": prompt + answer}
    return counts | {"prompt_tokens_details": {"cached_tokens": int}}


def choices(reason, **content):
    return {"choices": [{"index": 0, "logprobs": None, "finish_reason": reason, **content}]}


def test_completions(port):
    head = HEAD | {"object": "text_completion"}
    for prompt in "Hi", ["Hi"], spelled("Hi"), [spelled("Hi")]:
        status, reply = call(port, "/v1/completions", FIELDS | {"prompt": prompt, "stop": "gamma"}, "key")
        assert status == 200 and has(reply, head | choices("stop", text="alphabeta") | {"usage": usage(2, 3)})
        assert reply["id"].startswith("cmpl-")
    _, events = call(port, "/v1/completions", {"prompt": "Hi", "stream": True, "max_tokens": 2}, "key")
    assert events[-1] == "[DONE]" and has(events[-2], head | choices("length", text=str))
    assert "".join(event["choices"][0]["text"] for event in events[:-1]) == "alphabeta"


def test_chat_completions(port):
    messages = [{"role": "user", "content": [{"type": "text", "text": part} for part in "Hi"]}]
    status, reply = call(port, "/v1/chat/completions", FIELDS | {"messages": messages, "stop": ["x", "y"]}, "key")
    message = {"role": "assistant", "content": "alphabetagamma"}
    assert status == 200 and reply["id"].startswith("chatcmpl-") and has(reply["usage"], usage(len(HI_TOKENS), 4))
    assert has(reply, HEAD | {"object": "chat.completion"} | choices("stop", message=message))

    messages = [{"role": role, "content": None} for role in ("system", "developer", "user", "assistant", "tool")]
    body = {"messages": messages, "max_completion_tokens": 2, "stream": True, "stream_options": {"include_usage": True}}
    _, (first, *middle, last, counts, done) = call(port, "/v1/chat/completions", body, "key")
    head = HEAD | {"object": "chat.completion.chunk"}
    assert has(first, head | choices(None, delta={"role": "assistant", "content": ""}))
    assert "".join(event["choices"][0]["delta"]["content"] for event in middle) == "alphabeta"
    assert has(last, head | choices("length", delta={})) and done == "[DONE]"
    assert has(counts, head | {"choices": [], "usage": usage(55, 2)})


def test_errors(port):
    for path, body, key, status, code in [
        ("/v1/models", None, "wrong", 401, "invalid_api_key"),
        ("/v1/models/other", None, "key", 404, "invalid_request"),
        ("/v1/completions", {}, "key", 400, "invalid_request"),
        ("/v1/completions", {"prompt": "a" * 100}, "key", 400, "context_length_exceeded"),
        ("/v1/completions", {"prompt": "a" * 2000}, "key", 413, "invalid_request"),
    ]:
        error = {"message": str, "type": "invalid_request_error", "param": None, "code": code}
        assert has(list(call(port, path, body, key)), [status, {"error": error}])
