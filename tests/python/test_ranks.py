"""Experts across ranks, under Open MPI's mpirun."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from released_support import call

import nibble

pytestmark = pytest.mark.skipif(
    not (nibble.Ranks.available() and shutil.which("mpirun")), reason="it needs a build with MPI, and mpirun"
)

MPIRUN = ["timeout", "300", "mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
# Looking for fast networks takes each rank a second.
ON_THIS_HOST = [*MPIRUN, "--mca", "pml", "ob1", "--mca", "btl", "self,vader"]
PROGRAMS = [sys.executable, Path(__file__).with_name("rank_programs.py")]
PROMPT, NEW_TOKENS = [1, 2, 3], 12
BENCH = ["nibble", "bench", "--synthetic", "qwen3-moe-tiny", "--precision", "f32", "--niter", "1", "--no-check"]
BENCH += ["--context", "3", "--max-new-tokens", "3"]
ADDRESSES = "10.0.0.1", "10.0.0.2"


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, check=False, stdin=subprocess.DEVNULL)


@contextlib.contextmanager
def running(*command):
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=-1, stderr=subprocess.STDOUT, text=True) as job:
        try:
            yield job
        finally:
            job.terminate()


def process_of_rank(job, rank):
    def children(process):
        listed = [path.read_text() for path in Path(f"/proc/{process}/task").glob("*/children")]
        return [int(child) for child in " ".join(listed).split()]

    (mpirun,) = children(job.pid)
    mark = f"OMPI_COMM_WORLD_RANK={rank}\0".encode()
    return next(child for child in children(mpirun) if mark in Path(f"/proc/{child}/environ").read_bytes())


@pytest.fixture(scope="module")
def mixture(tmp_path_factory, language_model):
    """Eight experts, which three ranks cannot share evenly. One process builds most kernels, before several would."""
    folder = tmp_path_factory.mktemp("models") / "mixture"
    subprocess.run([*BENCH, folder], check=True, capture_output=True)
    for name in "tokenizer", "tokenizer_config", "config":
        shutil.copy(language_model / f"{name}.json", folder)
    return folder


def generate(folder, tokens=NEW_TOKENS):
    ids = ",".join(map(str, PROMPT))
    return ["nibble", "generate", folder, "--precision", "f32", "--ids", ids, "--max-new-tokens", str(tokens)]


@pytest.fixture(scope="module")
def tokens_of_one_device(mixture):
    printed = subprocess.run(generate(mixture), check=True, capture_output=True, text=True).stdout
    assert len(set(printed.split(","))) > 3
    return printed


@pytest.mark.usefixtures("mixture")
def test_the_benchmark_reports_each_ranks_share():
    result = run(*ON_THIS_HOST, "-n", "3", *BENCH, "--concurrency", "3", "--split", "experts", "--json")
    assert result.returncode == 0, result.stderr
    ranks = json.loads(result.stdout)["ranks"]
    one_expert = ranks[0]["expert_bytes"] / 2
    assert [rank["expert_bytes"] / one_expert for rank in ranks] == pytest.approx([2, 3, 3], 0.01)
    assert len({rank["weight_bytes"] - rank["expert_bytes"] for rank in ranks}) == 1
    assert [rank["requests"] for rank in ranks] == [2, 2, 2]


def test_three_ranks_give_the_tokens_of_one_device(mixture, tokens_of_one_device):
    result = run(*ON_THIS_HOST, "-n", "3", *generate(mixture), "--split", "experts")
    assert (result.returncode, result.stdout) == (0, tokens_of_one_device), result.stderr
    assert result.stderr.count("Device ") == 1
    assert re.findall(r"Rank (\d) on .* MB of experts", result.stderr) == ["0", "1", "2"]


def test_an_engine_spreads_its_requests_and_ranks_must_agree(mixture, language_model):
    result = run(*ON_THIS_HOST, "-n", "3", *PROGRAMS, "engine", mixture, language_model)
    assert (result.returncode, result.stdout) == (0, "checked\n"), result.stderr


def test_dispatch_and_combine_until_a_rank_ends_early():
    result = run(*ON_THIS_HOST, "-n", "3", *PROGRAMS, "exchange")
    assert result.stdout.count("checked") == 3, result.stderr
    assert result.returncode == 1
    assert "gives up: rank 2 has ended, and this one still needs it" in result.stderr


def test_the_largest_dispatch_is_timed_and_checked():
    result = run(*ON_THIS_HOST, "-n", "2", "nibble", "bench", "--dispatch", "768", "--niter", "1", "--json")
    assert result.returncode == 0, result.stderr
    (row,) = json.loads(result.stdout)["dispatch"]
    assert row["bytes_sent"] == pytest.approx(768 * (1 + 4) * 7168 * 2, 0.05)
    assert 0 < row["error"] < 5e-3


def test_only_rank_0_reports_a_failure(tmp_path):
    result = run(*ON_THIS_HOST, "-n", "2", *generate(tmp_path / "missing"), "--split", "experts")
    assert result.returncode == 1
    assert len(re.findall("nibble: .*missing", result.stderr)) == 1, result.stderr


def test_the_server_answers_from_all_ranks_until_one_dies(mixture, tokens_of_one_device):
    serve = [sys.executable, "-m", "nibble.llm", "serve", mixture, "--port", "0", "--precision", "f32"]
    options = ["--split", "experts", "--max-sequences", "3", "--prefill-chunk", "4", "--no-request-log"]
    with running(*ON_THIS_HOST, "-n", "3", *serve, *options) as job:
        port = int(re.search(r":(\d+)/v1", next(line for line in job.stdout if "Serving" in line))[1])
        body = {"prompt": PROMPT, "max_tokens": NEW_TOKENS, "temperature": 0}
        with ThreadPoolExecutor(4) as pool:
            replies = list(pool.map(lambda _: call(port, "/v1/completions", body), range(4)))
        text = call(port, "/detokenize", {"tokens": json.loads(f"[{tokens_of_one_device}]")})[1]["prompt"]
        assert [reply["choices"][0]["text"] for _, reply in replies] == [text] * 4

        os.kill(process_of_rank(job, 1), signal.SIGKILL)
        printed = job.communicate(timeout=30)[0]
    assert job.returncode != 0
    assert "rank 1 " in printed and "Serving" not in printed and "Traceback" not in printed


def processes_in(namespace):
    """Their names, by number."""
    found = {}
    for number in run("ip", "netns", "pids", namespace).stdout.split():
        with contextlib.suppress(OSError):
            found[int(number)] = Path(f"/proc/{number}/comm").read_text().strip()
    return found


def empty_and_delete(namespace):
    for number in processes_in(namespace):
        with contextlib.suppress(ProcessLookupError):
            os.kill(number, signal.SIGKILL)
    run("ip", "netns", "delete", namespace)


@pytest.fixture
def two_hosts(tmp_path):
    """Two network namespaces with one cable between them and no other: their names, and an mpirun for both."""
    names = [f"nibble-test-{os.getpid()}-{number}" for number in range(2)]
    with contextlib.ExitStack() as stack:
        if not shutil.which("ip"):
            pytest.skip("it needs iproute2")
        for name in names:
            if (made := run("ip", "netns", "add", name)).returncode != 0:
                pytest.skip(f"this machine refuses network namespaces: {made.stderr}")
            stack.callback(empty_and_delete, name)
        commands = [f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}"]
        for name, address in zip(names, ADDRESSES, strict=True):
            commands += [f"-n {name} address add {address}/24 dev cable"]
            commands += [f"-n {name} link set {link} up" for link in ("cable", "lo")]
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        # In place of ssh. With a name of its own, the second is another host to Open MPI.
        agent = tmp_path / "agent"
        agent.write_text(f'#!/bin/sh\nshift\nexec ip netns exec {names[1]} unshare --uts sh -c "hostname second; $*"\n')
        agent.chmod(0o755)
        hosts = ["--host", ",".join(ADDRESSES), "--mca", "plm_rsh_agent", agent, "-n", "2"]
        yield (
            names,
            ["ip", "netns", "exec", names[0], *MPIRUN, "--mca", "pml", "ob1", "--mca", "btl", "self,tcp", *hosts],
        )


def test_two_hosts_give_the_tokens_of_one_device(mixture, tokens_of_one_device, two_hosts):
    result = run(*two_hosts[1], *generate(mixture), "--split", "experts")
    assert (result.returncode, result.stdout) == (0, tokens_of_one_device), result.stderr
    assert re.search(r"Rank 1 on \S+ of second:", result.stderr)


def test_two_hosts_end_when_their_cable_is_cut(mixture, two_hosts):
    names, mpirun = two_hosts
    with running(*mpirun, "-x", "NIBBLE_RANK_TIMEOUT=3", *generate(mixture, 10**6), "--split", "experts") as job:
        next(line for line in job.stdout if line.startswith("Rank 1"))
        job.stdout.read(20)
        subprocess.run(["ip", "-n", names[1], "link", "set", "cable", "down"], check=True)
        deadline = time.monotonic() + 30
        while any("nibble" in processes_in(name).values() for name in names):
            assert time.monotonic() < deadline
            time.sleep(0.2)
        # mpirun itself goes on waiting for its daemon on the other host.
        assert any("rank 0 gives up: rank 1 has been silent for 3 s" in line for line in job.stdout)
        empty_and_delete(names[1])
