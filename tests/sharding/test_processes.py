"""Two processes on loopback."""

import pathlib
import runpy
import signal
import subprocess
import sys

import pytest

EXAMPLE = pathlib.Path(__file__).parents[2] / "examples" / "two_processes.py"
pytestmark = pytest.mark.slow

WORKER = f"""
import os, runpy, sys
import jax, numpy as np
import fhejax as fhe
from fhejax import ckks

address, rank, lost, how = sys.argv[1], *map(int, sys.argv[2:])
runpy.run_path({str(EXAMPLE)!r})["join"](address, rank)
params = fhe.Parameters(slots=4, scale_bits=40, depth=1, insecure=True)
data = np.full((2, len(params.basis(1)), params.n), 5, np.uint64)
x = ckks.Ciphertext(data, params, 1, params.scales[1], "ntt", "key")

with fhe.sharded(jax.make_mesh((2,), ("limbs",))):
    try:
        ckks.to_coefficients(x.replace(data=data + np.uint64(rank)))
    except fhe.Error as error:
        print(error, flush=True)
    for turn in range(3):
        if (turn, rank) == (2, lost):
            os.kill(os.getpid(), how)
        print("turn", turn, np.asarray(ckks.to_coefficients(x).data)[0, 0, 0], flush=True)
"""


def test_the_example(monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # nearly all of its time is compiling
    monkeypatch.setenv("FHEJAX_CACHE_DIR", "")  # which other tests must not inherit
    done = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and done.stdout.count("error") == 2, done.stderr


@pytest.mark.parametrize(
    "lost, how", [(0, signal.SIGKILL), (1, signal.SIGSTOP)], ids=["the first dies", "the second freezes"]
)
def test_a_lost_worker_ends_the_job_with_an_error(lost, how, tmp_path):
    (script := tmp_path / "worker.py").write_text(WORKER)
    start = runpy.run_path(str(EXAMPLE))["start_workers"]
    workers = start(
        script, str(lost), str(int(how)), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )
    try:
        output, errors = workers[1 - lost].communicate(timeout=240)
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()
    assert "different keys, weights or inputs" in output and "turn 1 5" in output, errors
    assert workers[1 - lost].returncode != 0 and "turn 2" not in output
    assert any(word in errors.lower() for word in ("gloo", "heartbeat", "unavailable")), errors
