"""Encoders beside ONNX Runtime and OpenVINO, and an NLI classifier's accuracy on CLINC150's domains."""

import json
import random
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy
from scipy.stats import binomtest

from benchmarks import learning, page, ratios
from benchmarks.learning import rows_of
from benchmarks.setup import Setup, log
from sayso import Decider, Decision
from sayso.bench.workloads import WORDS
from tests import head_families, releases
from tests.head_families import CLASSIFIER, RERANKER
from tests.oracle import vector

NLI = "MoritzLaurer/deberta-v3-xsmall-zeroshot-v1.1-all-33"
OPTIONS = 77
SENTIMENT = {"type": "choice", "criteria": {"NEGATIVE": None, "POSITIVE": None}}
TEAMS = ["billing", "shipping", "sales"]
TEAM = {"type": "choice", "criteria": dict.fromkeys(TEAMS)}
LAYA_QUESTIONS = {
    "team": TEAM | {"instructions": "Which team takes it?"},
    "refund": {"type": "noul", "instructions": "Does the customer want a refund?"},
}
# Every 15th test row is two of each intent.
ACCURACY_STEP = 15


@dataclass(frozen=True, slots=True)
class Task:
    """Questions that a model answers at Sayso's default settings."""

    model: Path
    questions: dict[str, dict]
    # It takes a count and the number of a piece of work, and returns states that no other piece has.
    states: Callable[[int, int], list[str]]
    # The states of one call in bulk.
    bulk: int
    calibration: Path | None = None
    # With a query, the states are documents, and one request ranks them all.
    query: str | None = None

    def asked(self, states: list[str]) -> dict[str, dict]:
        """Returns the questions about the query."""
        return {str(at): {"type": "noul", "instructions": document} for at, document in enumerate(states)}


def of_words(count: int, piece: int) -> list[str]:
    """Every piece has the same lengths, spread evenly from 5 to 60 words, so that no way gets easier pieces."""
    draw = random.Random(f"{count} {piece}")
    lengths = draw.sample([5 + round(55 * (at + 0.5) / count) for at in range(count)], count)
    return [" ".join(draw.choices(WORDS, k=length)) for length in lengths]


def _learned(setup: Setup, folder: Path) -> Task:
    """`sayso learn` makes the fit, and so chooses the precision."""
    fit, test = rows_of(setup, "val"), rows_of(setup, "test")
    intents, model = sorted({row["label"] for row in fit})[:OPTIONS], releases.download(releases.MINILM)
    (folder / "rows.jsonl").write_text("\n".join(json.dumps(row) for row in fit if row["label"] in intents))
    learning.run("suite", "build", folder / "rows.jsonl", "--label", "label", "-o", folder / "suite")
    learning.run("learn", folder / "suite", "--model", model, "-o", folder / "fits.json")
    [stored] = json.loads((folder / "fits.json").read_text())["fits"]
    question = {
        "type": "choice",
        "instructions": stored["asked"]["instructions"],
        "criteria": stored["asked"]["options"],
    }
    texts = [row["text"] for row in test if row["label"] in intents]

    def states(count: int, piece: int) -> list[str]:
        """A number makes each one new, so that no cache has its answer."""
        draw = random.Random(f"{count} {piece}")
        return [f"{draw.randrange(10**6)} {text}" for text in draw.sample(texts, count)]

    return Task(model, {stored["question"]: question}, states, 1024, folder / "fits.json")


def _saved(name: str, folder: Path) -> Path:
    """The peers read tokenizer.json, which not every repository has."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    for loader in (AutoModelForSequenceClassification, AutoTokenizer):
        loader.from_pretrained(name).save_pretrained(folder / "model")
    return folder / "model"


TASKS: dict[str, Callable[[Setup, Path], Task]] = {
    "MiniLM": _learned,
    "NLI": lambda *_: Task(releases.download(NLI), {"team": TEAM}, of_words, 32),
    "Laya": lambda _, folder: Task(head_families.laya(folder / "laya"), LAYA_QUESTIONS, of_words, 16),
    "classifier": lambda _, folder: Task(_saved(CLASSIFIER, folder), {"label": SENTIMENT}, of_words, 64),
    "reranker": lambda _, folder: Task(
        _saved(RERANKER, folder), {}, of_words, 128, query="When will my order be refunded?"
    ),
}
LOADS = ("one state", "in bulk")


def compare(task: Task, folder: Path, pace: ratios.Pace) -> Iterator[list[str]]:
    """Yields a row for each of `LOADS`."""
    from benchmarks import encoder_peers

    def way(answer: Callable[[list[str]], object], count: int, each: int, piece: int) -> tuple[int, float]:
        states = task.states(count, piece)
        return count, ratios.timed(lambda: [answer(states[at : at + each]) for at in range(0, count, each)])

    def ours(states: list[str]) -> list[Decision]:
        if task.query:
            return [decider.decide(task.query, task.asked(states))]
        if len(states) == 1:
            return [decider.decide(states[0], task.questions)]
        found = decider.decide_many(states, task.questions)
        if not all(isinstance(each, Decision) for each in found):
            raise SystemExit("A state was not answered.")
        return found

    with Decider(task.model, calibration=task.calibration and str(task.calibration)) as decider:
        peers, states = encoder_peers.build(task, folder), task.states(8, -1)
        answers = [list(each.answers.values()) for each in ours(states)]
        expected = list(map(vector, answers[0] if task.query else [first for first, *_ in answers]))
        if (gap := numpy.abs(peers[0][0](states)[0] - expected).mean()) > 0.02:
            raise SystemExit(f"The first peer's probabilities differ from Sayso's by {gap:.2f}.")
        for count, each in ((task.bulk // 8, 1), (task.bulk, task.bulk)):
            own, rivals = partial(way, ours, count, each), []
            own(0)
            for variants in peers:
                ways = [partial(way, variant, count, each) for variant in variants]
                rivals.append(min(ways, key=lambda way: min(way(0)[1] for _ in range(2))))
            found = ratios.compare(own, *rivals, pace=pace)
            speed = f"{1000 / found[0].ours:.3g} ms" if each == 1 else f"{found[0].ours:,.0f} a second"
            yield [decider.provenance.precision, speed, *map(str, found)]


def speed(setup: Setup, chosen: Sequence[str] = (), pace: ratios.Pace = ratios.THOROUGH) -> str:
    """With `chosen`, only the models whose rows have one of those texts are measured. Each is saved when it ends."""
    from benchmarks.encoder_peers import PEERS

    headings = ("model", "precision", "speed", *PEERS)
    table = page.Rows("encoders", headings, [f"{name}, {load}" for name in TASKS for load in LOADS])
    if not (names := [name for name in TASKS if not chosen or any(text in name for text in chosen)]):
        raise SystemExit(f"No row's name has such a text. The rows are: {'; '.join(TASKS)}.")
    for name in names:
        log(name)
        with tempfile.TemporaryDirectory() as folder:
            rows = compare(TASKS[name](setup, Path(folder)), Path(folder), pace)
            for load, row in zip(LOADS, rows, strict=True):
                table.add(f"{name}, {load}", row, setup.describe(method=f"`Decider` on the CPU; {ratios.METHOD}"))
        page.write("encoders", str(table))
    return str(table)


def nli_accuracy(setup: Setup) -> str:
    rows = rows_of(setup, "test")[::ACCURACY_STEP]
    domains = json.loads((setup.clinc150 / "clinc150-domains.json").read_text())
    domain_of = {intent: name.replace("_", " ") for name, intents in domains.items() for intent in intents}
    bare = {"type": "choice", "criteria": dict.fromkeys(domain_of.values())}
    wordings = {
        "none": bare,
        "`What is this request about?`": bare | {"instructions": "What is this request about?"},
        "`This request is about {}.`": bare | {"instructions": "This request is about {}."},
    }
    table = []
    with Decider(head_families.BART) as decider:
        for name, question in wordings.items():
            decisions = decider.decide_many([row["text"] for row in rows], {"q": question})
            pairs = zip(rows, decisions, strict=True)
            right = sum(domain_of[row["label"]] == decision.answers["q"].choice for row, decision in pairs)
            low, high = binomtest(right, len(rows)).proportion_ci(method="wilson")
            table.append((name, f"{right / len(rows):.1%}", f"{low:.0%} to {high:.0%}"))
            log(str(table[-1]))
    method = f"{head_families.BART}; every {ACCURACY_STEP}th row of CLINC150's test set, {len(rows)} in all"
    return f"{page.table(('instructions', 'accuracy', '95% interval'), table)}\n\n{setup.describe(method=method)}"
