"""`sayso bench`."""

import asyncio
import secrets
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from sayso.bench.workloads import WORKLOADS, Shape
from sayso.errors import SaysoError, SettingsError
from sayso_cli.flags import DEFAULT_URL, AsJson, Timeout
from sayso_cli.terminal import Steps, print_json, print_table

if TYPE_CHECKING:
    from sayso.bench.report import Report
    from sayso.bench.runs import Benchmark

DEFAULT_CONCURRENCY = 16
_SHAPE = Shape()
_HEADINGS = ("load", "questions/s", "p50 ms", "p95 ms", "p99 ms", "errors", "work ratio", "replicas", "imbalance")


def bench(
    url: Annotated[str, typer.Option(help="Any System One server. A key is read from TYPESAFE_API_KEY.")] = DEFAULT_URL,
    workload: Annotated[str, typer.Option(help=f"One of {', '.join(WORKLOADS)}.")] = "unique",
    requests: Annotated[int, typer.Option(help="Requests in a run; a search may send more.", min=1)] = 200,
    rate: Annotated[float | None, typer.Option(help="Requests a second, open loop.", min=0.001, max=1_000_000)] = None,
    concurrency: Annotated[
        int | None, typer.Option(help="Requests kept in flight.", min=1, show_default=str(DEFAULT_CONCURRENCY))
    ] = None,
    max_p99_ms: Annotated[
        float | None, typer.Option(help="Search for the highest rate within this p99.", min=0.001, max=86_400_000)
    ] = None,
    questions: Annotated[
        int | None, typer.Option(help="Questions in a request; where states come back, half ask just one.", min=1)
    ] = None,
    states: Annotated[int, typer.Option(help="States in play, where they come back.", min=1)] = _SHAPE.states,
    min_words: Annotated[
        int | None,
        typer.Option(
            help="The shortest state; a word is about a token.",
            min=1,
            show_default=f"{_SHAPE.min_words}, or a tenth of --max-words if that is less",
        ),
    ] = None,
    max_words: Annotated[int, typer.Option(help="The longest state.", min=1)] = _SHAPE.max_words,
    warm_up: Annotated[int, typer.Option(help="Requests to send first and not count.", min=0)] = 8,
    seed: Annotated[
        int | None, typer.Option(help="Default: a new one, since a server caches what it has seen.")
    ] = None,
    model: Annotated[str, typer.Option(help="The model that requests name.")] = "jev-latest",
    timeout: Timeout = 600,
    as_json: AsJson = False,
) -> None:
    """Put a server under load, and report its throughput, latency and work ratio."""
    if workload not in WORKLOADS:
        raise SettingsError(f"Unknown workload {workload}. Use one of {', '.join(WORKLOADS)}.")
    if rate and (concurrency or max_p99_ms is not None):
        raise SettingsError("--rate fixes the arrivals, so it cannot go with --concurrency or --max-p99-ms.")
    if workload == "rubric" and (questions or min_words or max_words != _SHAPE.max_words):
        typer.echo("rubric has lengths of its own, and ignores --questions, --min-words and --max-words.", err=True)
    min_words = min_words or min(_SHAPE.min_words, max(1, max_words // 10))
    if min_words > max_words:
        raise SettingsError(f"--min-words is {min_words}, which is above --max-words, {max_words}.")
    from sayso.bench.load import ServerUnderLoad
    from sayso.bench.runs import Benchmark, search

    shape = Shape(questions, states, min_words, max_words)
    seed = secrets.randbelow(10**9) if seed is None else seed
    in_flight, target, steps = concurrency or DEFAULT_CONCURRENCY, ServerUnderLoad(url, model, None, timeout), Steps()
    benchmark = Benchmark(target, workload, shape, requests, seed, steps)
    reports = benchmark.reports

    async def measure() -> float | None:
        async with target:
            await benchmark.warm_up(warm_up, in_flight)
            if max_p99_ms is not None:
                return await search(benchmark.run, in_flight, max_p99_ms)
            await benchmark.run(rate=rate, concurrency=None if rate else in_flight)
            return None

    try:
        with steps:
            best = asyncio.run(measure())
    except KeyboardInterrupt:
        if reports:
            _print(benchmark, None, as_json)
        typer.echo("Stopped. The run that was under way is not reported.", err=True)
        raise

    _print(benchmark, best, as_json)
    if best and not as_json:
        typer.echo(f"The highest rate with a p99 within {max_p99_ms:g} ms is {best:.3g} requests/s.")
    if max_p99_ms is not None and not best:
        raise SaysoError(f"Found no rate with a p99 within {max_p99_ms:g} ms and no errors. {_failures(reports[-1])}")
    if max_p99_ms is None and reports[0].errors:
        raise SaysoError(_failures(reports[0]))


def _failures(report: "Report") -> str:
    counts = ", ".join(f"{count} x {name}" for name, count in report.errors.items())
    failed = f"{sum(report.errors.values())} of {report.requests} requests failed: {counts}. {report.first_error}"
    return failed if counts else ""


def _print(done: "Benchmark", best: float | None, as_json: bool) -> None:
    if as_json:
        plan = {"workload": done.workload, "shape": asdict(done.shape), "requests": done.requests, "seed": done.seed}
        print_json(plan | {"highest_rate": best, "runs": list(map(asdict, done.reports))})
    else:
        typer.echo(f"{done.workload}, seed {done.seed}")
        print_table([_HEADINGS, *map(_row, sorted(done.reports, key=lambda report: report.offered_rate or 0))])


def _row(report: "Report") -> list[str]:
    def show(value: float | None, digits: int) -> str:
        return "-" if value is None else f"{value:,.{digits}f}"

    return [
        f"{report.offered_rate:.3g}/s" if report.offered_rate else f"{report.concurrency} at a time",
        show(report.questions_per_second, 1),
        *(show(latency, 0) for latency in (report.p50_ms, report.p95_ms, report.p99_ms)),
        str(sum(report.errors.values())),
        show(report.work_ratio, 2),
        show(len(report.requests_by_replica) or None, 0),
        show(report.imbalance, 2),
    ]
