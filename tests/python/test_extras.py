"""Runs tests/extras/ where optimum-intel is: in the exporter's environment, which borrows what it lacks from this."""

import os
import subprocess
import sysconfig
from pathlib import Path

import pytest


def test_with_optimum_intel_and_transformers(tmp_path):
    exports = Path(os.environ.get("NIBBLE_TEST_EXPORTS", tmp_path))
    if not (python := exports.parent / "python-export/bin/python").exists():
        pytest.skip("run tools/get-exports")
    # Unlike PYTHONPATH, this puts them last, and so leaves transformers the versions that it wants.
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.path.append({sysconfig.get_path('purelib')!r})")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    command = [python, "-m", "pytest", "-q", "-p", "no:cacheprovider", Path(__file__).parents[1] / "extras"]
    environment = os.environ | {"PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
