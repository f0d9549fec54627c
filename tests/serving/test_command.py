"""`fhejax serve` as a command: its refusals, and real processes that are killed, run out of disk, or meet a crowd."""

import concurrent.futures
import shutil
import socket
import subprocess

import jax.numpy as jnp
import numpy as np
import pytest

import fhejax as fhe
from fhejax.bench.overhead import compare, line
from fhejax.bench.serving import ServerProcess, crowd, logistic_score
from fhejax.errors import InputError, ServerError
from fhejax.serving import command
from tests.serving.servers import VECTOR, compiled, connect, httpx, record, square, square_program
from tests.support import DEEP, TINY, uniform, worst

X = uniform(4)


@pytest.fixture
def arguments(tmp_path):
    fhe.save(square_program(), tmp_path / "square.fhe")
    return tmp_path / "square.fhe", "--keys", tmp_path / "keys", "--allow-insecure"


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "example.org", "localhost.example.org"])
def test_any_address_but_the_loopback_needs_a_token(host, monkeypatch):
    """Nothing is bound: the test stops the command where it would make its socket."""

    class Binding(Exception):
        pass

    def stop(host, port):
        raise Binding

    monkeypatch.setattr(command, "bound_socket", stop)
    monkeypatch.setattr(command, "_log_to_stderr", lambda: None)
    monkeypatch.delenv("FHEJAX_TOKEN", raising=False)
    with pytest.raises(InputError, match="a token is needed"):
        command.serve([], host=host)
    with pytest.raises(Binding):
        command.serve([])
    monkeypatch.setenv("FHEJAX_TOKEN", "")
    with pytest.raises(InputError, match="a token is a string"):
        command.serve([], host=host)
    monkeypatch.setenv("FHEJAX_TOKEN", "0123456789")
    with pytest.raises(Binding):
        command.serve([], host=host)


def test_bad_options_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr(command, "_log_to_stderr", lambda: None)
    (empty := tmp_path / "empty").write_text("# none yet\n")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for options, message in [
            ({"tokens": empty}, "holds no token"),
            ({"tokens": tmp_path / "absent"}, "No such file"),
            ({"tls_key": empty}, "needs its certificate"),
            ({"tls_cert": empty}, "cannot use --tls-cert"),
            ({"disk": "plenty"}, "--disk is a size"),
            ({"queue": 0}, "queue"),
            ({}, "already in use"),
        ]:
            with pytest.raises(fhe.Error, match=message):
                command.serve([], port=taken.getsockname()[1], **options)
    assert [command._size("", text) for text in ("16GiB", "1.5 gib", "500MB", "7")] == [
        16 << 30,
        3 << 29,
        5e8,
        7,
    ]


@pytest.mark.slow
def test_a_server_that_is_killed_in_an_upload_and_in_a_call_loses_nothing(arguments, tmp_path, monkeypatch):
    """Each kill comes once half of a body has been sent, or all of it. The client is told nothing, and carries on."""
    from fhejax.serving import connection

    servers, pieces, count = [ServerProcess(*arguments)], connection._pieces, iter(range(1000))
    keys, restarts = len(square_program().interface.keys.entries), []

    def restart():
        servers.append(ServerProcess(*arguments, port=servers[0].port))

    def interrupted(body):
        if (number := next(count)) not in (2, keys + 2):
            yield from pieces(body)
            return
        sent = len(body) // 2 if number == 2 else len(body)
        yield body[:sent]
        servers[-1].process.kill()
        servers[-1].process.wait()
        restarts.append(len(list(tmp_path.glob("keys/*/*/*.fhe"))))
        restart()
        raise httpx.WriteError("the server is gone")

    monkeypatch.setattr(connection, "_pieces", interrupted)
    try:
        with connect(servers[0].url) as remote:
            sent = record(remote)
            assert worst(remote(X), square(X)) < 1e-7 and worst(remote(-X / 2), square(X / 2)) < 1e-7
            assert restarts == [2, keys] and sent == [("POST", "calls")] * 3
    finally:
        servers[-1].__exit__()


@pytest.mark.slow
def test_over_tls_with_a_limit_on_the_size_of_files(arguments, tmp_path):
    """The limit stands in for a full disk, and is lifted while a new client waits."""
    resource = pytest.importorskip("resource")
    if not shutil.which("openssl") or not hasattr(resource, "prlimit"):
        pytest.skip("needs openssl and Linux")
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=test"
    names = "-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key
    subprocess.run(["openssl", *request.split(), *names], check=True, capture_output=True)
    with ServerProcess(*arguments, "--tls-cert", certificate, "--tls-key", key, token="t0ken") as server:
        with pytest.raises(ServerError, match="CERTIFICATE_VERIFY_FAILED"):
            connect(server.url, token="t0ken", patience=0)
        options = {"token": "t0ken", "ca_file": certificate}
        with connect(server.url, **options) as old, concurrent.futures.ThreadPoolExecutor(1) as pool:
            soft, hard = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
            resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (1000, hard))
            new = pool.submit(connect, server.url, **options)
            with pytest.raises(ServerError, match=r"507.*File too large"):
                connect(server.url, patience=0, **options)
            assert worst(old(X), square(X)) < 1e-7 and not new.done()
            resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (soft, hard))
            with new.result() as remote:
                assert worst(remote(X), square(X)) < 1e-7
    assert not list(tmp_path.glob("keys/*/*"))


@pytest.mark.slow
def test_50_clients_make_2000_requests_with_room_for_5_sets_of_keys(arguments):
    fhe.save(program := compiled(lambda x: x * x, VECTOR.replace(params=TINY, level=3)), arguments[0])
    size = program.interface.keys.nbytes
    with ServerProcess(*arguments, "--key-memory", 5 * size) as server:
        warm = server.metrics()
        first, *_, last = quarters = list(crowd(server, np.square, 50, 2000, threads=3))
    assert last["requests"] == last["fhejax_batch_items_sum"] == 2000 and last["error"] < 1e-7
    assert all(found["fhejax_key_memory_bytes"] == 5 * size for found in quarters)
    assert last["fhejax_compilations_total"] == warm["fhejax_compilations_total"]
    loads, growth = (
        last[name] - first[name] for name in ("fhejax_key_loads_total", "process_resident_memory_bytes")
    )
    assert loads > 1000 and growth < loads * size / 2


@pytest.mark.slow
def test_the_benchmark_runs_and_a_logistic_scores_request_is_under_100_kb(tmp_path):
    fhe.save(logistic_score(), tmp_path / "score.fhe")
    figures = dict(compare(tmp_path / "score.fhe", tmp_path / "keys", repeats=2))
    assert 90_000 < figures["request bytes"] < 100_000 and figures["bare call"] > 0
    assert figures["largest difference of their results"] < 1e-4
    assert all(line(*figure).startswith(figure[0]) for figure in figures.items())


@pytest.mark.slow
def test_the_benchmark_runs_a_calibrated_program_on_the_arguments_beside_it(tmp_path):
    """Random arguments from its range would trip its guard."""
    samples = list(np.random.default_rng(0).uniform(-0.1, 0.1, (16, 4)))
    function = fhe.jit(jnp.exp, params=DEEP, guard=True)
    fhe.save(
        function.compile(fhe.Encrypted(4, range=(-2, 2)), calibrate=samples), path := tmp_path / "exp.fhe"
    )
    with pytest.raises(InputError, match=r"Save them as a tuple in .*exp\.inputs\.fhe"):
        next(compare(path, tmp_path / "keys", repeats=1))
    fhe.save((samples[0],), tmp_path / "exp.inputs.fhe")
    assert dict(compare(path, tmp_path / "keys", repeats=1))["largest difference of their results"] < 1e-4
