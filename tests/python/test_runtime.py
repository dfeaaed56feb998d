import ast
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import nibble

DOUBLING = """<net version="11"><layers>
<layer id="0" name="in" type="Parameter"><data shape="..." element_type="TYPE"/><output><port id="0" names="x"/></output></layer>
<layer id="1" name="sum" type="Add"><input><port id="0"/><port id="1"/></input><output><port id="2" names="y,z"/></output></layer>
<layer id="2" name="out" type="Result"><input><port id="0"/></input></layer></layers><edges>
<edge from-layer="0" from-port="0" to-layer="1" to-port="0"/><edge from-layer="0" from-port="0" to-layer="1" to-port="1"/>
<edge from-layer="1" from-port="2" to-layer="2" to-port="0"/></edges></net>"""  # noqa: E501


@pytest.fixture
def doubling(tmp_path):
    def make(element_type="f32", **options):
        (tmp_path / "model.xml").write_text(DOUBLING.replace("TYPE", element_type))
        return nibble.Core().compile_model(tmp_path / "model.xml", **options)

    return make


def step(tokens, past):
    ids = np.array([tokens])
    mask, positions = np.ones((1, past + len(tokens)), int), past + np.arange(len(tokens))[None]
    return {"input_ids": ids, "attention_mask": mask, "position_ids": positions, "beam_idx": [0]}


def test_arrays_of_any_layout_go_in_and_results_are_found_by_any_key(doubling):
    model, x = doubling(), np.arange(12, dtype=np.float32).reshape(3, 4)
    for given in x, x.T, x[::-1, ::2], x.astype(">f4"), x.astype(np.float64), x[:0], x[1, 2]:
        result = model({"x": given})["y"]
        assert (result.dtype, result.shape, result.tolist()) == (np.float32, given.shape, (2 * given).tolist())
    first, second = model(x), model([x + 1])
    assert first["z"][0, 1] == first[0][0, 1] == first[model.output()][0, 1] == 2
    assert (list(second), second["y"][0, 1]) == (["y"], 4)


@pytest.mark.parametrize(("element_type", "dtype"), [("f16", np.float16), ("bf16", np.float32), ("u8", np.uint8)])
def test_types(doubling, element_type, dtype):
    result = doubling(element_type)({"x": [1, 100]})[0]
    assert (result.dtype, result.tolist()) == (dtype, [2, 200])


def test_refusals_name_the_cause(doubling):
    model = doubling("u8")
    for inputs, cause in (
        ({"q": 1}, "no input 'q'; it has x"),
        ({"x": [1.5]}, "not f64"),
        ({"x": [256]}, "not i64"),
        ({"x": ["a"]}, "cannot hold"),
    ):
        with pytest.raises(nibble.Error, match=cause):
            model(inputs)
    for options, cause in ({"speed": 9}, "no option 'speed'"), ({"fusion": "no"}, "fusion cannot be 'no'"):
        with pytest.raises(nibble.Error, match=cause):
            doubling(**options)
    with pytest.raises(nibble.OutOfMemory, match="400000"):
        doubling(device_caps='{"max_allocation": 99999}')(np.zeros(100000, np.float32))


def test_state_generator_profiling_and_selection(language_model, tmp_path):
    model = nibble.Core().compile_model(language_model, "", {"profiling": True}, dump_selection=tmp_path / "dump.json")
    request = model.create_infer_request()
    tokens = [int(request.infer(step([5], 0))["logits"].argmax())]
    saved = [variable.state for variable in request.query_state()]
    request.reset_state()
    for variable, value in zip(request.query_state(), saved, strict=True):
        variable.state = value
    tokens.append(int(request.infer(step(tokens, 1))["logits"].argmax()))

    assert all(node.duration_us > 0 for node in request.profiling_info)
    dumped = json.loads((tmp_path / "dump.json").read_text())["inferences"][1]["nodes"]
    assert [node["kernel"] for node in dumped] == [node.kernel for node in request.get_selection().nodes]
    assert "fc_gemv" in str(nibble.Core().explain(language_model, shapes={"input_ids": [1, 1]}))
    generation = model.create_generator().generate([5], on_token=lambda token: token != tokens[1])
    assert (generation.tokens, generation.end) == (tokens, "callback")


def test_a_callback_runs_on_another_thread_and_its_failure_reaches_the_waiter(doubling):
    request, seen = doubling().create_infer_request(), []
    request.set_callback(lambda tag: seen.append((tag, request.results[0].tolist(), threading.current_thread())), "tag")
    request.start_async({"x": [4]})
    request.wait()
    assert seen[0][:2] == ("tag", [8]) and seen[0][2] is not threading.current_thread()
    request.set_callback(lambda _: 1 / 0)
    request.start_async()
    with pytest.raises(ZeroDivisionError):
        request.wait()


def test_other_threads_run_during_a_call_and_can_cancel_it(language_model):
    generator = nibble.Core().compile_model(language_model).create_generator()
    finished = threading.Event()

    def keep_cancelling():
        while not finished.wait(0.01):
            generator.cancel()

    threading.Timer(0.2, keep_cancelling).start()
    with pytest.raises(nibble.Cancelled):
        generator.generate([1] * 200000, max_new_tokens=1, prefill_chunk=1)
    finished.set()


def test_kernels():
    kernels, random = nibble.Kernels(), np.random.default_rng(0)
    x, residual, weight = (random.standard_normal(shape).astype(np.float32) for shape in [(3, 50), (3, 50), 50])
    on_device = [kernels.upload(array) for array in (x, residual, weight)]
    kernels.add_rms_norm(*on_device, 1e-6)
    total = x + residual
    np.testing.assert_allclose(
        kernels.download(on_device[0]), total / np.sqrt((total**2).mean(1, keepdims=True) + 1e-6) * weight, 1e-5
    )
    assert kernels.download(kernels.reduce(on_device[1], "argmax", [1])).tolist() == total.argmax(1).tolist()
    assert kernels.download(kernels.top_k(on_device[2], 2)[1]).tolist() == np.argsort(-weight)[:2].tolist()
    combined = kernels.combine(kernels.upload([[[2], [8]]], "bf16"), kernels.upload([[0.5, 0.25]], "f32"))
    assert (kernels.download(combined).tolist(), kernels.last_selection().kernel) == ([[3]], "expert_combine")


def test_the_stub_names_what_the_extension_has():
    def declared(body):
        names = [node.target.id if isinstance(node, ast.AnnAssign) else getattr(node, "name", "_") for node in body]
        return {name for name in names if name[0] != "_"}

    stub = ast.parse((Path(nibble.__path__[0]) / "_core.pyi").read_text()).body
    for owner, body in [(nibble._core, stub)] + [
        (getattr(nibble._core, node.name), node.body) for node in stub if isinstance(node, ast.ClassDef)
    ]:
        assert declared(body) == {name for name in vars(owner) if name[0] != "_"}


def test_a_child_process_keeps_the_whole_list_of_drivers():
    drivers = os.environ.get("OCL_ICD_FILENAMES", "libnone.so") + ":libnone.so"
    script = "import nibble, os; nibble.Core().get_available_devices(); os.system('printenv OCL_ICD_FILENAMES')"
    printed = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"OCL_ICD_FILENAMES": drivers})
    assert printed.decode().strip() == drivers
