"""When requests are freed, and how the interpreter exits while they work."""

import gc
import subprocess
import sys
import threading
import weakref

import pytest

import nibble

START = """
import atexit, itertools, sys, threading, time
farewells = []
atexit.register(lambda: [farewell() for farewell in farewells])
import nibble, numpy as np
model = nibble.Core().compile_model(sys.argv[1])
request, generator, ids = model.create_infer_request(), model.create_generator(), [np.ones((1, 99), int)]
begun = threading.Event()

def repeat(action):
    def loop():
        while True:
            action()
            begun.set()
    threading.Thread(target=loop, daemon=True).start()

class Slow:
    def __del__(self, sleep=time.sleep):
        sleep(0.2)  # Other threads get to ask for the GIL while the interpreter is being torn down.
slow = Slow()
"""


@pytest.mark.parametrize(
    "work",
    [
        "repeat(lambda: request.infer(ids))",
        "repeat(lambda: (request.start_async(ids), request.wait()))",
        "repeat(model.create_infer_request); repeat(nibble.Core().get_available_devices)",
        "repeat(lambda: nibble.Core().compile_model(sys.argv[1], progress=lambda *_: begun.set())(ids))",
        "kernels = nibble.Kernels(); x = np.ones((999, 999), np.float32).T; repeat(lambda: kernels.upload(x))",
        "repeat(lambda: generator.generate([1], max_new_tokens=10**9, on_token=lambda _: begun.set()))",
        "repeat(lambda: generator.generate([1], on_token=lambda _: (begun.set(), time.sleep(999))))",
        "engine = model.create_engine(); engine.add([1], max_new_tokens=10**9); repeat(engine.step)",
        "engine = nibble.Engine(model); repeat(lambda: engine.cancel(engine.add([1]))); repeat(engine.step)",
        "request.set_callback(lambda _: (begun.set(), request.start_async())); request.start_async(ids)",
        "request.set_callback(lambda _: (begun.set(), time.sleep(999))); request.start_async(ids)",
        "request.set_callback(lambda _: request); request.start_async(ids); begun.set()",
        # An atexit function that was registered before the import may still rely on a daemon thread.
        "repeat(lambda: request.infer(ids)); farewells += [begun.clear, begun.wait] * 3",
    ],
)
def test_the_interpreter_exits_cleanly(scripted, work):
    script = f"{START}\n{work}\nbegun.wait()\nsys.exit(7)"
    result = subprocess.run([sys.executable, "-c", script, scripted()], capture_output=True, timeout=120, check=False)
    assert (result.returncode, result.stderr) == (7, b"")


@pytest.mark.parametrize("inputs", [None, {"input_ids": [[1]]}, {}])
def test_a_callback_that_refers_to_its_request_is_collected(scripted, inputs):
    request = nibble.Core().compile_model(scripted()).create_infer_request()
    request.set_callback(lambda own: own.results, request)
    if inputs:
        request.start_async(inputs)
        request.wait()
    elif inputs is not None:
        with pytest.raises(nibble.Error, match="input_ids"):
            request.start_async(inputs)
            request.wait()
    reference = weakref.ref(request)
    del request
    gc.collect()
    assert reference() is None


def test_a_running_request_lives_until_its_callback_has_run(scripted):
    request = nibble.Core().compile_model(scripted()).create_infer_request()
    shapes, done = [], threading.Event()
    request.set_callback(lambda own: (shapes.append(own.results[0].shape[:2]), done.set()), request)
    request.start_async([[[1] * 999]])
    del request
    gc.collect()
    assert done.wait(120) and shapes == [(1, 999)]


def test_a_forked_child_is_told_why_it_cannot_infer_and_waits_for_no_thread_of_its_parent(scripted):
    work = """
import os
engine = model.create_engine()
request.start_async(ids), request.wait()
repeat(lambda: generator.generate([1], max_new_tokens=10**9, on_token=lambda _: begun.set()))
begun.wait()
if os.fork() == 0:
    refusals = 0
    for action in lambda: request.start_async(ids), generator.reset, engine.step, lambda: engine.add([1]):
        try:
            action()
        except nibble.Error as error:
            refusals += "spawn" in str(error)
    sys.exit(7 if refusals == 4 else 1)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert subprocess.run([sys.executable, "-c", START + work, scripted()], timeout=120, check=False).returncode == 7
