"""Programs written against the `nibble` package of commit 1ee4476.

Never edit this file to follow a change: if it fails, the change broke a promise to users.
"""

import json
import subprocess
from collections.abc import Mapping

import numpy as np
import pytest
from released_support import ALPHA, BETA, END, GAMMA, scripted_model, write_ir

import nibble

X = np.array([[1, 2, 3]], np.float32)


@pytest.fixture
def doubling(tmp_path):
    layers = [("Parameter", 'shape="?,3" element_type="f32"', [], "x"), ("Add", "", [0, 0], "y,z")]
    return write_ir(tmp_path / "model.xml", [*layers, ("Result", "", [1], "")])


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    """A transformer with random weights."""
    folder = tmp_path_factory.mktemp("released") / "decoder"
    options = ["--niter", "1", "--context", "40", "--max-new-tokens", "3", "--no-check"]
    subprocess.run(["nibble", "bench", "--synthetic", "qwen2-tiny", folder, *options], check=True, capture_output=True)
    return nibble.Core().compile_model(folder)


def test_names():
    names = """Cancelled CandidateReport CompiledModel Core DeviceInfo DeviceTensor Error Explanation Generation
        Generator InferRequest Kernels NodeReport OutOfMemory Outputs Port ProfilingInfo VariableState"""
    for name in names.split():
        assert name in nibble.__all__ and isinstance(getattr(nibble, name), type)
    assert issubclass(nibble.Error, RuntimeError)
    assert issubclass(nibble.Cancelled, nibble.Error) and issubclass(nibble.OutOfMemory, nibble.Error)
    assert nibble.__version__ == nibble.version and nibble.version[0].isdigit()


def test_devices():
    core = nibble.Core()
    info = core.get_device_info(device_name=core.available_devices[0])
    assert isinstance(info, nibble.DeviceInfo) and info.id == core.get_available_devices()[0]
    assert all(isinstance(text, str) and text for text in (info.name, info.tier, info.description))
    assert core.get_device_info().id in core.available_devices


def test_compiled_model_ports_and_outputs(doubling):
    model = nibble.Core().compile_model(model=str(doubling), device_name="", config={"PRECISION": "f32"})
    assert isinstance(model, nibble.CompiledModel) and model.device in nibble.Core().available_devices
    (x,), (y,) = model.inputs, model.outputs
    assert isinstance(x, nibble.Port) and (x.any_name, x.element_type, x.shape) == ("x", "f32", [-1, 3])
    assert {"y", "z"} <= set(y.names)
    assert [model.input().any_name, model.input(key="x").any_name, model.output(key=y).any_name] == ["x", "x", "y"]
    for inputs in X, [X], {"x": X}, {0: [[1, 2, 3]]}, {x: X}, None:
        outputs = model(inputs=inputs)
        assert isinstance(outputs, nibble.Outputs) and isinstance(outputs, Mapping)
        assert [outputs[key].tolist() for key in ("y", "z", 0, y)] == [[[2, 4, 6]]] * 4
    assert (list(outputs), len(outputs), outputs.values()[0].dtype, outputs.get("q")) == (["y"], 1, np.float32, None)
    with pytest.raises(nibble.Error):
        model({"q": X})


def test_options(doubling, tmp_path):
    stages = []
    model = nibble.Core().compile_model(
        doubling,
        precision="auto",
        fusion=False,
        profiling=True,
        small_copies="auto",
        small_copy_limit=64,
        cache_dir=tmp_path / "cache",
        force_kernel=[],
        force_layout="",
        device_caps='{"max_allocation": 99999}',
        dump_selection=tmp_path / "selection.json",
        dump_dir=tmp_path / "dump",
        dump_tensors=["Add1"],
        progress=lambda stage, done, total: stages.append((stage, done, total)),
    )
    assert model(np.ones((100, 3)))[0].sum() == 600
    assert json.loads((tmp_path / "selection.json").read_text())["inferences"][0]["nodes"]
    assert any((tmp_path / "dump").iterdir()) and isinstance(stages[-1][0], str) and stages[-1][1] == stages[-1][2]
    with pytest.raises(nibble.OutOfMemory):
        model(np.ones((100000, 3)))


def test_request(doubling):
    request, seen = nibble.Core().compile_model(doubling, profiling=True).create_infer_request(), []
    assert isinstance(request, nibble.InferRequest)
    request.set_tensor(key="x", value=X)
    assert request.infer()["y"].tolist() == request.results[0].tolist() == [[2, 4, 6]]
    assert request.infer(inputs=X + 1)[0].tolist() == request.get_output_tensor(index=0).tolist() == [[4, 6, 8]]
    assert request.get_tensor(key="z").tolist() == request.get_output_tensor().tolist() == [[4, 6, 8]]

    request.set_callback(callback=lambda tag: seen.append((tag, request.results[0].sum())), userdata="tag")
    request.start_async(inputs=X)
    request.wait()
    request.set_callback(None)
    request.start_async()
    assert request.wait_for(timeout=100000) is True and seen == [("tag", 12)]
    request.cancel()

    request.infer(np.ones((100, 3)))
    (node,) = [node for node in request.get_profiling_info() if node.node_name == "Add1"]
    assert isinstance(node, nibble.ProfilingInfo) and node.kernel in [other.kernel for other in request.profiling_info]
    assert node.primitive == "eltwise" and min(node.bytes, node.launches) > 0 <= min(node.start_us, node.duration_us)
    assert node.kernel in [report.kernel for report in request.get_selection().nodes]


def test_explanation(doubling):
    explanation = nibble.Core().explain(model=doubling, device_name="", shapes={"x": [100, 3]}, fusion=True)
    (node,) = [node for node in explanation.nodes if node.name == "Add1"]
    assert isinstance(explanation, nibble.Explanation) and isinstance(node, nibble.NodeReport) and explanation.device
    assert (node.primitive, node.shape, node.launches) == ("eltwise", [100, 3], 1)
    assert all(isinstance(text, str) for text in (node.details, node.weights_layout, node.knobs))
    (chosen,) = [candidate for candidate in node.candidates if candidate.kernel == node.kernel]
    assert isinstance(chosen, nibble.CandidateReport) and isinstance(chosen.priority, int) and chosen.rejected == ""
    assert node.kernel in str(explanation) and node.kernel in json.dumps(json.loads(explanation.to_json()))
    assert explanation.to_dot().startswith("digraph")


def test_variables(tmp_path):
    model = nibble.Core().compile_model(scripted_model(tmp_path))
    assert model([[[ALPHA]]])["logits"].argmax() == BETA
    model.reset_state()
    request = model.create_infer_request()
    (steps,) = request.query_state()
    assert isinstance(steps, nibble.VariableState) and steps.name == "steps"
    steps.state = np.array([10], np.float32)
    for reset, expected in (lambda: None, 11), (steps.reset, 2), (lambda: None, 3), (request.reset_state, 2):
        reset()
        request.infer([[[ALPHA]]])
        assert steps.state.tolist() == [expected]


def test_trimming_the_cache(decoder):
    request = decoder.create_infer_request()
    ids = {"input_ids": [[5, 6, 7]], "attention_mask": [[1, 1, 1]], "position_ids": [[0, 1, 2]], "beam_idx": [0]}
    request.infer(ids)
    request.trim_state(tokens=2)
    assert {variable.state.shape[2] for variable in request.query_state()} == {1}


def test_generator(tmp_path):
    generator = nibble.Core().compile_model(scripted_model(tmp_path)).create_generator()
    assert isinstance(generator, nibble.Generator)
    generation = generator.generate(
        prompt=[9, 9, 9],
        max_new_tokens=9,
        stop_tokens=[END],
        temperature=0.5,
        top_k=1,
        top_p=0.9,
        repetition_penalty=1.1,
        seed=3,
        prefill_chunk=2,
        on_token=None,
    )
    assert isinstance(generation, nibble.Generation) and len(generation.times) == 4
    assert (generation.tokens, generation.end, generation.reused_tokens) == ([ALPHA, BETA, GAMMA, END], "stop_token", 0)
    generation = generator.generate([9], on_token=lambda token: token != BETA)
    assert (generation.tokens, generation.end) == ([ALPHA, BETA], "callback")
    generation = generator.generate([9])
    assert (len(generation.tokens), generation.end) == (128, "length")
    with pytest.raises(nibble.Cancelled):
        generator.generate([9], on_token=lambda _: generator.cancel())


def test_generator_keeps_its_context(decoder):
    generator = decoder.create_generator()
    tokens = generator.generate([5, 6, 7], max_new_tokens=2).tokens
    assert generator.context == [5, 6, 7, tokens[0]]
    assert generator.generate([5, 6, 8], max_new_tokens=1).reused_tokens == 2
    generator.reset()
    assert generator.context == []


def test_kernels():
    kernels = nibble.Kernels(device="", profiling=False)

    def up(values, element_type="f32"):
        return kernels.upload(array=values, element_type=element_type)

    def down(tensor):
        return kernels.download(tensor=tensor).tolist()

    x = kernels.upload(np.array([[1, 4, 2], [6, 3, 5]], np.float32))
    assert isinstance(x, nibble.DeviceTensor) and (x.element_type, x.shape) == ("f32", [2, 3])
    assert x.columns(width=2).shape == [2, 2]
    expected = {"sum": 21, "mean": 3.5, "product": 720, "max": 6, "min": 1, "argmax": 3, "argmin": 0}
    assert {name: down(kernels.reduce(x, name)) for name in expected} == pytest.approx(expected)
    assert down(kernels.reduce(x=x, reduction="max", axes=[1], keep_dims=True)) == [[4], [6]]
    assert [down(part) for part in kernels.top_k(x=x, k=1, axis=0, largest=False)] == [[[1, 3, 2]], [[0, 1, 0]]]
    assert isinstance(kernels.last_selection(), nibble.NodeReport)

    x, residual = up([[3, -3]]), up([[1, 5]])
    kernels.rms_norm(x=x, weight=up([1, 2]), epsilon=0, weight_offset=1)
    assert down(x)[0] == pytest.approx([2, -3], rel=1e-5)
    kernels.add_rms_norm(x=x, residual=residual, weight=up([1, 1]), epsilon=2.5, weight_offset=0)
    assert down(residual)[0] + down(x)[0] == pytest.approx([3, 2, 1, 2 / 3], rel=1e-5)

    weights = up([[0.5, 0.25]])
    assert down(kernels.combine(rows=up([[[2], [8]]]), weights=weights, experts=None)) == [[3]]
    assert down(kernels.combine_by_expert(rows=up([[[2]], [[8]]]), weights=weights, experts=up([[1, 0]], "i32"))) == [
        [4.5]
    ]
    kernels.finish()
