"""`sayso ask`."""

import base64
import dataclasses
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.table import Table

from sayso.core.answers import Answer, ChoiceAnswer, Decision, NoulAnswer, SetAnswer
from sayso.core.decision import as_text
from sayso.core.questions import Query, validate
from sayso.errors import DeadlineError, RequestError, SaysoError, SettingsError, UnreachableError
from sayso.operation.settings import ModelSettings
from sayso_cli import fits
from sayso_cli.flags import AsJson, Model, Timeout, Url, local_model, with_flags
from sayso_cli.rows import TargetOptions
from sayso_cli.terminal import console, echo, print_json, printable

if TYPE_CHECKING:
    from sayso.core.requests import SystemOneRequest

_BAR_WIDTH = 20
_MOST_ROWS = 10


@with_flags(ModelSettings)
def ask(
    file: Annotated[str, typer.Argument(help="A System One request as JSON; - is standard input.")] = "-",
    url: Url = None,
    model: Model = None,
    image: Annotated[list[Path] | None, typer.Option(help="An image that opens the state; may be repeated.")] = None,
    diff: Annotated[
        Path | None,
        typer.Option(help="Ask nothing, and compare the questions with this calibration file's.", metavar="FILE"),
    ] = None,
    as_json: AsJson = False,
    timeout: Timeout = 600,
    **flags: Any,
) -> None:
    """Answer one request, from a server or from a model loaded on the spot."""
    from sayso.core.requests import SystemOneRequest
    from sayso.core.strict_json import parse

    settings = local_model(url, model, flags)
    body = parse(_read(file))
    if diff:
        if as_json:
            raise SettingsError("--diff prints text, so it cannot go with --json.")
        # A suite's questions.json holds only questions.
        asked = body.get("questions", body) if isinstance(body, dict) else body
        fits.show_differences(validate(Query, {"state": "", "questions": asked}).to_request().questions, diff)
        return
    if image and isinstance(body, dict) and isinstance(urls := body.get("images") or [], list):
        files = (base64.b64encode(_read(str(path))).decode() for path in image)
        body["images"] = [*urls, *(f"data:application/octet-stream;base64,{file}" for file in files)]
    query = validate(SystemOneRequest, body)
    response = _ask(query, TargetOptions(url, settings, None, timeout, None))
    if as_json:
        from pydantic_core import to_jsonable_python

        from sayso.server.dialects.systemone import response_to

        print_json(to_jsonable_python(response_to(response)))
    else:
        console().print(_table(response.answers))
        for name, answer in response.answers.items():
            referred = f", and should be referred as {answer.x_refer or 'unsure'}"
            advice = {True: ", and may be acted on", False: referred, None: ""}[answer.x_act]
            if answer.x_model:
                echo(f"{name} was answered by the model {answer.x_model}.")
            if answer.x_fit:
                echo(f"{name} was answered by the fit {answer.x_fit}{advice}.")
        for name, options in response.estimated_options.items():
            echo(f"{name}: the engine left out {len(options)} options, which are estimated.", err=True)


def _read(file: str) -> bytes:
    if file != "-":
        try:
            return Path(file).read_bytes()
        except OSError as error:
            raise RequestError(f"Cannot read {file}: {error.strerror}.") from None
    if sys.stdin.isatty():
        raise RequestError('Name a file, or pipe in a request like {"state": "...", "questions": {...}}.')
    return sys.stdin.buffer.read()


def _ask(query: "SystemOneRequest", target: TargetOptions) -> Decision:
    import asyncio

    from sayso.client.base import decide_query
    from sayso.core.image_sources import InlineImages

    if settings := target.settings:
        # The images are checked before the model loads, so that a mistake in them is reported at once.
        asyncio.run(query.with_images(InlineImages(settings.max_images), {}))
    try:
        with target.open() as (decider, steps):
            if not settings:
                return decide_query(decider, query)
            steps("Deciding")
            return dataclasses.replace(decide_query(decider, query), model=settings.name)
    except UnreachableError as error:
        raise SaysoError(f"{error} Start `sayso serve`, or use --model.") from None
    except DeadlineError:
        raise SaysoError(f"The server did not answer in {target.timeout:g} s. Raise --timeout.") from None


def _table(answers: dict[str, Answer]) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in ("question", "answer", "option"):
        table.add_column(heading, overflow="fold")
    table.add_column("probability", no_wrap=True, min_width=_BAR_WIDTH + 7)
    for name, answer in answers.items():
        verdict, rows = _rows(answer)
        for index, (option, p) in enumerate(rows):
            lead = ("", "") if index else (printable(name), printable(verdict))
            table.add_row(*lead, printable(option), f"{p:6.1%} {'█' * round(p * _BAR_WIDTH)}")
    return table


def _rows(answer: Answer) -> tuple[str, list[tuple[str, float]]]:
    if isinstance(answer, NoulAnswer):
        return "yes" if answer.noul > 0.5 else "no", [("yes", answer.noul), ("no", 1 - answer.noul)]
    if isinstance(answer, ChoiceAnswer):
        rows = sorted(answer.probabilities.items(), key=lambda row: -row[1])
        if len(rest := rows[_MOST_ROWS - 1 :]) > 1:
            rows[_MOST_ROWS - 1 :] = [(f"({len(rest)} more)", sum(p for _, p in rest))]
        return answer.choice, rows
    if isinstance(answer, SetAnswer):
        rows = sorted(answer.probabilities.items(), key=lambda row: -row[1])
        # The probabilities of the rest do not add up, so their row has the largest.
        if len(rest := rows[(shown := max(_MOST_ROWS - 1, len(answer.set))) :]) > 1:
            rows[shown:] = [(f"({len(rest)} more, at most)", rest[0][1])]
        return ", ".join(answer.set) or "(none)", rows
    levels = [(f"{key}: {as_text(answer.legend[key])}", p) for key, p in answer.probabilities.items()]
    return f"{answer.score:.2f}", levels
