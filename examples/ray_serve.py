"""Two replicas of one server under Ray Serve. They share a key directory, and nothing else.

    pip install ".[serve]" "ray[serve]==2.61.0" && python examples/ray_serve.py

`Replica` and `serve.run` are all that a cluster needs. The rest keeps this demonstration on the loopback.
"""

import concurrent.futures
import os
import pathlib
import secrets
import site
import socket
import sys
import tempfile

import httpx
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

import fhejax as fhe

RAY_VERSION = "2.61.0"  # whose source `start_local_ray` follows
TOLERANCE = 1e-5


class Replica:
    """Ray builds the application in each replica's process, and routes to it once it is warm."""

    def __init__(self, program, directory, token):
        self.served = fhe.serving.create_app(program, directory, tokens=token)

    def __serve_build_asgi_app__(self):
        return self.served


class LocalReplica(Replica):
    """Ray gives each replica a gRPC port on every interface, and has no setting for it."""

    def __init__(self, *arguments):
        from ray.serve._private import replica

        add_port = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, address: add_port(server, "127.0.0.1:0")
        super().__init__(*arguments)


def start_local_ray(folder):
    """A Ray that contacts no other host. By default it does so in four ways."""
    for name in [name for name in os.environ if name.startswith("RAY_")]:
        del os.environ[name]
    os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112 (at Ray's own 15, replicas starve on a busy machine)
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"  # enough for ray.init, though `ray start` reports that once
    # Otherwise it aims a socket at a public host to learn its address, even if it is given 127.0.0.1.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    # Even with no usage statistics and no dashboard, it asks the clouds' metadata servers unless it finds this file.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ |= {"PYTHONUSERBASE": site.getuserbase(), "HOME": str(folder)}
    import ray

    if ray.__version__ != RAY_VERSION:
        sys.exit(f"these settings were checked for Ray {RAY_VERSION}, and this is {ray.__version__}")
    ray.init(
        "local",
        num_cpus=2,
        num_gpus=0,
        resources={"TPU": 0},  # or on a machine that has one, it asks a metadata server too
        include_dashboard=False,
        object_store_memory=100 << 20,
        _node_ip_address="127.0.0.1",
        _temp_dir=str(folder),
    )
    return ray


def items_by_replica(url, token):
    """Each scrape reaches one replica, which is known by the time at which it started.

    Several go at once, since Ray may send all that come one after another to the same replica.
    """

    def scrape(_):
        text = http.get(f"{url}/metrics").text
        figures = {x.name: x.value for family in text_string_to_metric_families(text) for x in family.samples}
        return figures["fhejax_batch_items_created"], int(figures["fhejax_batch_items_sum"])

    with (
        httpx.Client(headers={"Authorization": f"Bearer {token}"}, trust_env=False) as http,
        concurrent.futures.ThreadPoolExecutor(8) as threads,
    ):
        found = dict(threads.map(scrape, range(200)))
    return list(found.values())


def main(folder):
    random, token = np.random.default_rng(0), secrets.token_hex(32)
    weights, rows = random.uniform(-1, 1, 30), random.uniform(-1, 1, (40, 30))
    fhe.save(
        fhe.jit(lambda x: weights @ x).compile(fhe.Encrypted((30,), range=(-1, 1))), folder / "score.fhe"
    )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    ray = start_local_ray(folder)
    from ray import serve

    try:
        serve.start(http_options={"host": "127.0.0.1", "port": port})
        # Ray's access log would hold the addresses, and so the clients' identities.
        options = {
            "num_replicas": 2,
            "max_constructor_retry_count": 1,
            "max_ongoing_requests": 64,
            "logging_config": {"enable_access_log": False},
        }
        deployment = serve.deployment(serve.ingress()(LocalReplica), **options)
        serve.run(deployment.bind(folder / "score.fhe", folder / "keys", token))

        url = f"http://127.0.0.1:{port}"
        with fhe.connect(url, token=token) as remote, concurrent.futures.ThreadPoolExecutor(4) as threads:
            scores = np.array(list(threads.map(remote, rows)))
        counts = items_by_replica(url, token)
    finally:
        ray.shutdown()

    error = np.max(np.abs(scores - rows @ weights))
    print(f"one upload of keys, and the replicas scored {' and '.join(map(str, counts))} rows")
    print(f"largest error: {error:.1e}")
    if not (error <= TOLERANCE and sum(counts) == len(rows) and len(counts) == 2 and all(counts)):
        sys.exit("each replica should have scored some rows, and all within the tolerance")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        main(pathlib.Path(temporary))
