"""Tests that need optimum-intel and transformers. tests/python/test_extras.py runs them in the exporter's environment.

Those whose export is absent skip.
"""

import contextlib
import os
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
sys.path += [str(ROOT / "tools/models"), str(ROOT / "tests/python")]

import no_telemetry  # noqa: E402, F401


@pytest.fixture
def export():
    def find(name):
        if not (folder := Path(os.environ["NIBBLE_TEST_EXPORTS"], name)).is_dir():
            pytest.skip(f"run tools/get-exports {name}")
        return folder

    return find


@pytest.fixture
def oracle():
    """Loads a class as it is, on OpenVINO's CPU plugin with nothing narrowed."""
    exact = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0", "KV_CACHE_PRECISION": "f32"}
    return lambda model_class, folder: model_class.from_pretrained(folder, ov_config=exact)


@pytest.fixture
def without_openvino():
    """Within it, OpenVINO can compile nothing, and what it has compiled cannot run."""
    import openvino

    @contextlib.contextmanager
    def forbidding():
        with pytest.MonkeyPatch.context() as patch:
            for owner, names in [
                (openvino.Core, ["compile_model", "import_model"]),
                (openvino.CompiledModel, ["__call__", "create_infer_request"]),
                (openvino.InferRequest, ["infer", "start_async"]),
            ]:
                for name in names:
                    patch.setattr(owner, name, lambda *_, name=name, **__: pytest.fail(f"OpenVINO's {name} was called"))
            yield

    return forbidding
