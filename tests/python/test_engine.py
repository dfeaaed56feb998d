"""nibble.Engine, and nibble.llm's jobs on it."""

import asyncio
import contextlib
import itertools
import queue
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from released_support import ALPHA, BETA, COMMAND, GAMMA, PIECES, call, events_in, serving

import nibble
from nibble.llm import cli, protocol, server
from nibble.llm.answer import TextOptions
from nibble.llm.engine import Engine, Job, QueueFull, Sampling, Summary
from nibble.llm.text import Vocabulary

LONG = list(range(300, 400))


@pytest.fixture(scope="module")
def model(language_model):
    return nibble.Core().compile_model(language_model, precision="f32")


@pytest.fixture
def with_nan(scripted):
    """A scripted model whose logits after token 9 are NaN."""
    folder = scripted()
    weights = np.fromfile(folder / "openvino_model.bin", np.float32)
    weights[2:].reshape(len(PIECES), -1)[9] = np.nan
    weights.tofile(folder / "openvino_model.bin")
    return folder


def finish(engine):
    """Each request's tokens and last event."""
    tokens, ends = {}, {}
    while not engine.idle():
        for event in engine.step():
            tokens.setdefault(event.request, []).extend([] if event.token is None else [event.token])
            ends[event.request] = event
    return tokens, ends


def test_requests_share_steps_and_get_what_they_get_alone(model, language_model):
    engine, generator = model.create_engine(step_rows=16, max_sequences=2), model.create_generator()
    assert engine.batching() == nibble.Core().explain(language_model).batching == "Requests share steps"
    asked = [(LONG[:20], {}), ([5], {"temperature": 1, "top_k": 9, "seed": 3}), ([6, 7], {"repetition_penalty": 2})]
    for prompt, _ in asked:
        engine.add(prompt)
    engine.step()
    assert (engine.statistics().running, engine.statistics().waiting, engine.idle()) == (2, 1, False)
    engine = nibble.Engine(model)
    numbers = [engine.add(prompt, max_new_tokens=6, **options) for prompt, options in asked]
    engine.cancel(cancelled := engine.add([8]))
    tokens, ends = finish(engine)
    for number, (prompt, options) in zip(numbers, asked, strict=True):
        assert tokens[number] == generator.generate(prompt, max_new_tokens=6, **options).tokens
        assert (ends[number].end, ends[number].error) == ("length", None)
    assert (tokens[cancelled], ends[cancelled].end, engine.statistics().steps) == ([], "cancelled", 6)


def test_the_kv_cache_options(language_model):
    sizes = []
    for kind in "f16", "u8":
        engine = nibble.Engine(nibble.Core().compile_model(language_model, kv_cache_tokens=64, kv_cache_type=kind))
        with pytest.raises(nibble.OutOfMemory, match="bounded to 64"):
            engine.add(LONG)
        number = engine.add(LONG[:60])
        assert len(finish(engine)[0][number]) == 5
        sizes.append(engine.statistics().kv_cache_bytes)
    assert sizes[1] < sizes[0]
    with pytest.raises(nibble.Error, match="i32"):
        nibble.Core().compile_model(language_model, kv_cache_type="i32")


def test_a_failure_is_an_event_of_its_request_alone(with_nan):
    engine = nibble.Engine(nibble.Core().compile_model(with_nan))
    bad, good = engine.add([9]), engine.add([8], stop_tokens=[GAMMA])
    tokens, ends = finish(engine)
    assert (ends[bad].end, type(ends[bad].error)) == ("failed", nibble.Error) and "NaN" in str(ends[bad].error)
    assert (tokens[good], ends[good].end) == ([ALPHA, BETA, GAMMA], "stop_token")
    with serving(with_nan) as process:
        assert [call(process.port, "/v1/completions", {"prompt": [token]})[0] for token in (9, 8)] == [500, 200]
        assert call(process.port, "/health")[0] == 200


def test_ctrl_c_ends_a_generators_long_prefill(scripted):
    generator = nibble.Core().compile_model(scripted()).create_generator()
    prompt, tokens = [1] * 3_000_000, []
    threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        generator.generate(prompt, prefill_chunk=1, on_token=tokens.append)
    assert tokens == [] and generator.generate([1], max_new_tokens=1).tokens == [ALPHA]


def test_the_interpreter_exits_with_a_step_queued_ahead(language_model):
    script = "import nibble, sys; engine = nibble.Engine(nibble.Core().compile_model(sys.argv[1]))\n"
    script += "engine.add([1]); engine.step(); sys.exit(7)"
    result = subprocess.run([sys.executable, "-c", script, language_model], capture_output=True, check=False)
    assert (result.returncode, result.stderr) == (7, b"")


def start(engine, prompt, tokens=None, stops=()):
    events = queue.SimpleQueue()
    engine.submit(job := Job(prompt, Sampling(tokens), stops, events.put, text_options=TextOptions(ignore_eos=True)))
    return job, events


def outcome(events):
    text = ""
    while isinstance(event := events.get(timeout=120), str):
        text += event
    return text, event


def test_jobs_end_beside_one_that_goes_on_and_leave_their_text_cached(model, language_model):
    engine = Engine(model, Vocabulary(language_model), 30000, 2, prefill_chunk=8)
    with contextlib.closing(engine):
        alone, _ = outcome(start(engine, [11], 12)[1])
        endless, endless_events = start(engine, [11])

        long_job, events = start(engine, LONG[::-1] * 200)
        text, first = outcome(start(engine, [12], 8)[1])
        engine.cancel(long_job)
        assert outcome(events) == ("", Summary("cancelled", 20000, 0, []))
        assert outcome(start(engine, LONG[::-1], 1)[1])[1].reused_tokens > 0

        cut, second = outcome(start(engine, [12], 8, [text[7:12]])[1])
        assert (first.reason, second.reason, cut) == ("length", "stop", text[: text.index(text[7:12])])

        engine.submit(Job([13], Sampling(2), (), (broken := queue.SimpleQueue()).put, cancelled=True))
        assert outcome(broken)[1].reason == "cancelled"
        engine.submit(Job([13], Sampling(9), (), lambda event: 1 / 0 if isinstance(event, str) else broken.put(event)))
        assert isinstance(outcome(broken)[1], ZeroDivisionError)

        assert engine.load == 1
    text, summary = outcome(endless_events)
    assert text.startswith(alone) and summary.reason == "cancelled" and endless.cancelled


@pytest.mark.parametrize(
    ("flags", "most"),
    [([], 288), (["--max-queue", "3"], 4), (["--max-sequences", "2"], 34), (["--max-queue=1", "--max-sequences=2"], 3)],
)
def test_the_flags_that_bound_the_load(scripted, flags, most):
    folder = scripted()
    args = cli.make_parser().parse_args(["serve", str(folder), *flags])
    with contextlib.closing(cli.make_engine(args, cli.load_model(args, folder), Vocabulary(folder), 10**7)) as engine:
        for _ in range(most):
            start(engine, [9])
        with pytest.raises(QueueFull):
            start(engine, [9])


def test_the_server_reports_cached_tokens_and_the_bound_of_the_cache(language_model):
    with serving(language_model, "--kv-cache-tokens", "128", "--max-sequences", "1") as process:

        def complete(prompt, **fields):
            return call(process.port, "/v1/completions", {"prompt": prompt, "max_tokens": 1} | fields)

        replies = [complete(LONG)[1], complete([*LONG[:70], 1])[1]]
        replies.append(complete([*LONG[:70], 2], stream=True, stream_options={"include_usage": True})[1][-2])
        cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]
        assert cached[0] == 0 and 64 <= min(cached[1:]) <= max(cached) <= 70
        status, reply = complete(LONG * 2, stream=True)
        assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")


def test_text_that_has_piled_up_goes_in_one_chunk():
    async def stream():
        events, reply = asyncio.Queue(), protocol.Reply('"?"', chat=True)
        for event in 'a"', "?é", "\n", Summary("length", 1):
            events.put_nowait(event)
        return reply.chunk('a"?é\n'), [line async for line in server.chunks(events, reply, False)]

    merged, lines = asyncio.run(stream())
    assert events_in("".join(lines))[1:-2] == [merged]


def test_generate_says_why_only_when_each_token_computes_the_whole_text(scripted, run_llm, monkeypatch):
    arguments = "generate", scripted(), "a", "--raw", "--max-new-tokens", 1
    assert "take turns" not in run_llm(*arguments)[2]
    reason = "Requests take turns, and each token takes an inference over the whole text: a reason"
    monkeypatch.setattr(nibble.Engine, "batching", lambda _: reason)
    assert reason in run_llm(*arguments)[2]


def test_the_server_says_why_requests_take_turns(scripted):
    with subprocess.Popen([*COMMAND, "serve", scripted(), "--port", "0"], stderr=subprocess.PIPE, text=True) as process:
        said = "".join(itertools.takewhile(lambda line: not line.startswith("Serving"), process.stderr))
        process.kill()
    assert said.count("Requests take turns: read_value") == 1
