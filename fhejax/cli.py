"""The `fhejax` command."""

import functools
import itertools
import json
import pathlib
import sys
import tempfile
from typing import Annotated

import rich.console
import typer

from fhejax import runtime
from fhejax.bench import overhead, report, serving, uploading
from fhejax.bench.doctor import examine
from fhejax.errors import Error
from fhejax.frontend.program import Program
from fhejax.importers.command import compile_model
from fhejax.ring import registry
from fhejax.runtime import index
from fhejax.serving.command import serve

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def fhejax() -> None:
    """CKKS homomorphic encryption as a JAX compiler."""


@app.command()
def bench(
    rows: Annotated[
        list[str] | None,
        typer.Argument(
            help="Rows such as large/rotate, sets such as small, large, fastboot or compiler, or saved programs."
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with times in seconds.")] = False,
    print_ir: Annotated[
        bool, typer.Option("--print-ir", help="Print each program, to standard error.")
    ] = False,
    repeats: Annotated[int, typer.Option(min=1, help="Turns to take the median of.")] = 30,
    chain: Annotated[int | None, typer.Option(min=1, help="Further steps behind the marginal time.")] = None,
    backend: Annotated[
        str | None, typer.Option(help="triton, pallas, native, xla_cpu or xla. By default the fastest.")
    ] = None,
) -> None:
    """Time the reference workloads on this machine, beside SEAL on a CPU if TenSEAL is installed."""

    def show(row: str, program: Program) -> None:
        print(f"{row}:\n{program.compilation}\n", file=sys.stderr)

    chosen, results, progress = report.select(rows or []), [], rich.console.Console(stderr=True)
    with registry.backend(backend):
        with progress.status(chosen[0]) as status:
            for result in report.run(
                chosen, repeats=repeats, chain=chain, inspect=show if print_ir else None
            ):
                results.append(result)
                status.update(f"{len(results)} of {len(chosen)} rows done")
        if as_json:
            print(json.dumps(report.as_json(results), indent=2))
        else:
            rich.console.Console().print(report.as_table(results))


app.command()(serve)


@app.command()
def bench_http(
    program: Annotated[
        pathlib.Path | None,
        typer.Argument(help="A saved program. By default a logistic score of 30 features."),
    ] = None,
    repeats: Annotated[
        int | None,
        typer.Option(min=1, help="Calls to take the median of. By default 3 to 100, as fit in 5 s."),
    ] = None,
    inputs: Annotated[
        pathlib.Path | None,
        typer.Option(
            help="A saved tuple of clear arguments. By default PROGRAM.inputs.fhe, or else random ones."
        ),
    ] = None,
    crowd: Annotated[
        bool,
        typer.Option("--crowd", help="Instead, 50 clients make 2000 requests, with room for 5 sets of keys."),
    ] = False,
    upload: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="GIB", help="Instead, a client's memory while it uploads this much in keys."
        ),
    ] = None,
) -> None:
    """Time a program through `fhejax serve` on the loopback, against its bare call."""
    if upload is not None:
        print(uploading.report(upload << 30))
        return
    with tempfile.TemporaryDirectory() as folder:
        if program is None:
            runtime.save(serving.logistic_score(), program := pathlib.Path(folder, "score.fhe"))
        keys = pathlib.Path(folder, "keys")
        figures = itertools.starmap(overhead.line, overhead.compare(program, keys, repeats, inputs))
        for line in serving.crowd_report(program, keys) if crowd else figures:
            print(line, flush=True)


app.command("compile")(compile_model)


@app.command()
def info(
    file: Annotated[pathlib.Path, typer.Argument(help="A file that fhe.save wrote, or a store's directory.")],
) -> None:
    """Check a file and describe what it holds, or list a store. No secret is shown."""
    if (file / index.FILE).is_file() or any(file.glob("contents/*.fhe")):
        print("\n".join(map(str, runtime.Store(file).list(history=True))) or "The store is empty.")
    else:
        print(runtime.describe(file))


@app.command()
def rebuild(directory: Annotated[pathlib.Path, typer.Argument(help="A store's directory.")]) -> None:
    """Mend a store's old, damaged or missing index from its files. It exits with 1 if a file is unreadable."""
    print(done := runtime.Store.rebuild(directory))
    if done.unreadable:
        raise typer.Exit(1)


@app.command()
def doctor(
    test: Annotated[bool, typer.Option(help="Run a small encrypted program, and check its result.")] = True,
) -> None:
    """Show the versions, devices, memory and kernels in use, and test them. It exits with 1 if that fails."""
    if not examine(functools.partial(print, flush=True), test=test):
        raise typer.Exit(1)


def main() -> None:
    """Run the command. Our own errors print as one message, without a traceback."""
    try:
        app()
    except (Error, OSError) as error:
        sys.exit(f"fhejax: {error}")
