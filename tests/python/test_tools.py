"""The scripts that CI's verdict rests on, run against stand-ins for the exporter and for pip."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
NO_DOWNLOAD = 75


def write_program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/bash\n{body}\n")
    path.chmod(0o755)


def run(command, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "NIBBLE_TEST_MAY_SKIP"}
    environment |= {name: str(value) for name, value in variables.items()}
    return subprocess.run(["bash", "-c", command], cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.fixture
def get_exports(tmp_path):
    """Runs the real scripts on stand-ins for the packages, with a hub and an exporter that do what the test says."""

    def get(models, hub="return '.'", exporter="os.mkdir(sys.argv[-1])", oracle="exit 0"):
        environment = tmp_path / "python-export"
        write_program(
            environment / "bin/python",
            f'[[ $1 != *export_models.py ]] || exec "{sys.executable}" "$@"\necho "$@" >>"{tmp_path}/oracle"\n{oracle}',
        )
        (environment / "requirements.txt").write_bytes((ROOT / "tools/requirements/export.txt").read_bytes())
        (tmp_path / "huggingface_hub.py").write_text(f"def snapshot_download(name, **options):\n    {hub}\n")
        (tmp_path / "optimum/commands").mkdir(parents=True)
        (tmp_path / "optimum/commands/optimum_cli.py").write_text(f"import os, sys\ndef main():\n    {exporter}\n")
        return run(f"tools/get-exports {models}", NIBBLE_DOWNLOADS=tmp_path, PYTHONPATH=tmp_path)

    return get


def test_a_failed_download_costs_only_its_model(get_exports, tmp_path):
    result = get_exports("minilm-int8 t5-int8 operations", hub="assert 'MiniLM' not in name, 'no route'; return '.'")
    assert result.returncode == NO_DOWNLOAD
    assert "Left out minilm-int8" in result.stderr and "no route" in result.stderr
    recorded = (tmp_path / "oracle").read_text()
    assert "t5-int8" in recorded and "operation_cases.py" in recorded and "minilm" not in recorded


@pytest.mark.parametrize(
    ("fault", "status"),
    [({}, 0), ({"exporter": "raise ConnectionError"}, 1), ({"exporter": "pass"}, 1), ({"oracle": "exit 3"}, 3)],
)
def test_any_other_failure_of_an_export_is_one(get_exports, fault, status):
    assert get_exports("minilm-int8", **fault).returncode == status


@pytest.mark.parametrize(
    ("complaint", "status"),
    [
        ("WARNING: Retrying (Retry(total=4)) after connection broken", NO_DOWNLOAD),
        ("ERROR: No matching distribution found for numpy==99", 1),
    ],
)
def test_an_environment_tells_the_network_from_a_wrong_pin(tmp_path, complaint, status):
    write_program(tmp_path / "pip", f"echo '{complaint}' >&2; exit 1")
    write_program(tmp_path / "python3", f'mkdir -p "$4/bin" && cp "{tmp_path}/pip" "$4/bin"')
    command = "source tools/setup.sh; install_packages() { :; }; build_python"
    result = run(command, NIBBLE_DOWNLOADS=tmp_path, PATH=f"{tmp_path}:{os.environ['PATH']}")
    assert result.returncode == status
    assert complaint in result.stderr


def test_a_check_skips_only_where_it_may():
    command = "source tools/setup.sh; skip check-races 'no tool'"
    assert run(command).returncode == 0
    assert run(command, NIBBLE_TEST_MAY_SKIP="other|^check-").returncode == 0
    assert run(command, NIBBLE_TEST_MAY_SKIP="other").returncode == 1


def test_every_script_opts_out_before_it_imports_openvino_or_nncf():
    users = []
    for script in ROOT.glob("tools/**/*.py"):
        imports = sorted(
            (node.lineno, (getattr(node, "module", None) or alias.name).partition(".")[0])
            for node in ast.walk(ast.parse(script.read_text()))
            if isinstance(node, ast.Import | ast.ImportFrom)
            for alias in node.names
        )
        order = [name for _, name in imports if name in ("no_telemetry", "openvino", "nncf", "optimum")]
        if order:
            users.append(script.name)
            assert order[0] == "no_telemetry", script
    assert "export_models.py" in users
