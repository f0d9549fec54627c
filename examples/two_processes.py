"""Two processes share a batch, and then a matrix's terms, under `jax.distributed`.

    python examples/two_processes.py

This script is the client. It starts two workers, which talk over loopback and never see the secret key. On a
cluster, each worker runs `work` on its own machine, with the first one's address.
"""

import os
import pathlib
import socket
import subprocess
import sys
import tempfile

import jax
import numpy as np

import fhejax as fhe

WORKERS = 2
WAYS = ("batch", "terms")  # "limbs" works too, and takes longer to compile
TOLERANCE = 1e-5


def join(address, rank):
    """If a worker is silent for as long as the heartbeat's timeout, JAX ends the others with an error."""
    jax.distributed.initialize(
        address,
        WORKERS,
        rank,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=10,
        shutdown_timeout_seconds=10,
    )


def work(address, rank, folder):
    join(address, rank)
    program, keys, x = (fhe.load(folder / f"{name}.fhe") for name in ("program", "keys", "x"))
    for way in WAYS:
        mesh = jax.make_mesh((jax.device_count(),), (way,))
        with fhe.sharded(mesh):
            y = program(x, keys=keys)
        y = jax.device_put(y, jax.NamedSharding(mesh, jax.P()))  # each process gets all of it
        if rank == 0:
            fhe.save(y, folder / f"{way}.fhe")
    jax.block_until_ready(y)


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def start_workers(script, *arguments, **options):
    """One process for each rank, with one CPU device each and no proxy between them."""
    address = free_address()
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    commands = ([sys.executable, script, address, str(rank), *arguments] for rank in range(WORKERS))
    return [subprocess.Popen(command, env=environment, **options) for command in commands]


def main(folder):
    random = np.random.default_rng(0)
    weights, clear = random.uniform(-1, 1, (16, 16)), random.uniform(-1, 1, (2, 16))
    program = fhe.jit(lambda x: weights @ x).compile(fhe.Encrypted((16,), range=(-1, 1)))
    io = program.interface
    client = fhe.Client(io.params)
    keys, x = client.evaluation_keys(io.keys), client.encrypt(clear, io.inputs[0], batch_dims=1)
    for name, value in (("program", program), ("keys", keys), ("x", x)):
        fhe.save(value, folder / f"{name}.fhe")

    statuses = [worker.wait() for worker in start_workers(__file__, folder)]
    if any(statuses):
        sys.exit(f"the workers ended with the statuses {statuses}")

    alone = program(x, keys=keys)
    for way in WAYS:
        y = fhe.load(folder / f"{way}.fhe")
        error = np.max(np.abs(client.decrypt(y) - clear @ weights.T))
        same = np.array_equal(y.ciphertext.data, alone.ciphertext.data)
        print(f"by {way}: error {error:.1e}, {'the same bits as' if same else 'other bits than'} one device")
        if not error <= TOLERANCE or not (same or way == "terms"):
            sys.exit("that is wrong")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        work(sys.argv[1], int(sys.argv[2]), pathlib.Path(sys.argv[3]))
    else:
        with tempfile.TemporaryDirectory() as temporary:
            main(pathlib.Path(temporary))
