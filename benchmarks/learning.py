"""`sayso learn` on CLINC150: its accuracy beside scikit-learn's, what its gate refers, and its promise."""

import copy
import dataclasses
import hashlib
import json
import shutil
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import pandas

import sayso
from benchmarks import page
from benchmarks.setup import Setup, log
from sayso.core.decision import Request
from sayso.data.jobs import PinnedDecider, read_features
from sayso.data.suites.suite import Suite, open_suite
from sayso.fitting import method
from sayso.fitting.from_suite import Learnable
from sayso.fitting.rows import Rows, TrainingSet
from sayso.fitting.scores import Scores
from sayso.fitting.thresholds import Promise
from sayso.operation.settings import ModelSettings
from sayso.runtime.calibration.file import Fit
from sayso.runtime.formats import open_checkpoint
from tests import commands, releases
from tests.commands import ROOT

FOLDER = ROOT / ".cache/bench/clinc150"
ENCODER = "all-MiniLM-L6-v2"
MODELS = {ENCODER: releases.MINILM, "SmolLM2-135M": releases.SMOL}
PROMISE = Promise(0.05, 0.1)
RESAMPLES, SEEDS = 200, 20
DRAWN_ROWS, DRAWN_INTENTS, TEST_ROWS = 750, 50, 1500
LEFT_OUT_INTENTS = 30


def rows_of(setup: Setup, part: str) -> list[dict[str, str]]:
    if not setup.clinc150:
        raise SystemExit("This part needs --clinc150.")
    return [json.loads(line) for line in (setup.clinc150 / f"clinc150-{part}.jsonl").read_text().splitlines()]


def run(*args: object) -> str:
    if (done := commands.sayso(*args)).returncode:
        raise SystemExit(done.stderr)
    return done.stdout


def build_suite(setup: Setup) -> Suite:
    """CLINC150's validation rows are its fit part."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    rows = [row | {"part": part} for part in ("val", "test") for row in rows_of(setup, part)]
    (FOLDER / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    shutil.rmtree(FOLDER / "suite", ignore_errors=True)
    run("suite", "build", FOLDER / "rows.jsonl", "--label", "label", "--split", "part", "-o", FOLDER / "suite")
    return open_suite(FOLDER / "suite")


@dataclass(frozen=True, slots=True)
class Data:
    """One model's features of every row, with the labels as positions among the intents."""

    suite: Suite
    features: numpy.ndarray
    labels: numpy.ndarray
    is_fit: numpy.ndarray
    texts: numpy.ndarray
    intents: numpy.ndarray
    # The features of each intent's name, by its text.
    names: dict[str, numpy.ndarray]

    @classmethod
    def read(cls, setup: Setup, name: str) -> "Data":
        cases = list((suite := build_suite(setup)).cases())
        intents, labels = numpy.unique([case.labels["label"] for case in cases], return_inverse=True)
        is_fit = numpy.array([case.part == "fit" for case in cases])
        texts = numpy.array([case.request["state"] for case in cases], object)
        features, names = numpy.split(_features(name, found := Learnable.of(suite)), [len(cases)])
        return cls(suite, features, labels, is_fit, texts, intents, dict(zip(found.texts, names, strict=True)))

    def frame(self, rows: numpy.ndarray) -> pandas.DataFrame:
        parts = numpy.where(self.is_fit[rows], "train", "test")
        return pandas.DataFrame({"text": self.texts[rows], "label": self.intents[self.labels[rows]], "part": parts})

    def training_set(self, frame: pandas.DataFrame, **building: Any) -> TrainingSet:
        """Does what `sayso suite build` and `sayso learn` do up to the fitting, with the features at hand."""
        found = Learnable.of(sayso.build_suite(frame, label="label", **building))
        known = dict(zip(self.texts, self.features, strict=True)) | self.names
        return found.sets[0].reading(numpy.array([known[body["state"]] for body in found.states()]), ())

    def score(self, fit: Fit, rows: numpy.ndarray) -> Scores:
        """A row of an intent that the fit lacks is wrong, whatever its answer."""
        options = {option: at for at, option in enumerate(fit.asked.options)}
        wanted = numpy.array([options.get(intent, -1) for intent in self.intents])[self.labels[rows]]
        return _score(fit, self.features[rows], wanted, gated=True)


def _features(name: str, rows: Suite | Learnable) -> numpy.ndarray:
    """They are kept on disk, as `sayso learn` keeps them, so a second part need not read them again."""
    log(f"reading the features of {name}")
    with sayso.Decider(MODELS[name], engine="transformers", dtype="float32") as decider:
        return read_features(PinnedDecider.of(decider), rows.states, FOLDER / f"{name}.json.features").matrix


def _score(fit: Fit, features: numpy.ndarray, labels: numpy.ndarray, *, gated: bool) -> Scores:
    rows = Rows.of(features, dict(enumerate(labels)), [""] * len(labels))
    return rows.score(fit if gated else fit.model_copy(update={"gate": None}))


def accuracy(setup: Setup) -> str:
    columns = []
    for name, model in MODELS.items():
        data, flags = Data.read(setup, name), ("--model", model, "--engine", "transformers", "--json")
        (output := FOLDER / f"{name}.json").unlink(missing_ok=True)
        [report] = json.loads(run("learn", data.suite.folder, *flags, "--dtype", "float32", "-o", output))
        test, before = report["test"], report["sample_before"]
        columns.append(
            {
                "accuracy": f"{test['accuracy']:.1%}",
                "scikit-learn's, on the hidden state": f"{_rival(data, model):.1%}",
                "unlearned, on 50 of the rows": f"{before['accuracy']:.0%}" if before else "it refuses",
                "calibration error": f"{test['calibration_error']:.3f}",
            }
        )
        log(str(columns[-1]))
    table = page.table(("", *MODELS), [(measure, *(c[measure] for c in columns)) for measure in columns[0]])
    return f"{table}\n\n{setup.describe(method='the transformers engine in float32; one run')}"


def _rival(data: Data, model: str) -> float:
    """Returns the test accuracy of logistic regression, with C and the scaling tuned by five folds of the fit part."""
    hidden = data.features if model == releases.MINILM else _last_hidden_states(data.suite, model)
    sys.path.append(str(ROOT / ".cache/scikit-learn"))
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GridSearchCV
    from sklearn.pipeline import Pipeline
    from sklearn.preprocessing import StandardScaler

    log("tuning scikit-learn")
    raw = 1 / hidden.var(axis=0).mean()
    grids = [
        {"scale": [scaler], "fit__C": [unit * c for c in (0.003, 0.01, 0.03, 0.1, 0.3, 1, 3)]}
        for scaler, unit in ((StandardScaler(), 1), (StandardScaler(with_std=False), raw))
    ]
    search = GridSearchCV(Pipeline([("scale", None), ("fit", LogisticRegression(max_iter=1000))]), grids)
    search.fit(hidden[data.is_fit], data.labels[data.is_fit])
    return search.score(hidden[~data.is_fit], data.labels[~data.is_fit])


def _last_hidden_states(suite: Suite, model: str) -> numpy.ndarray:
    """Reads the prompts that Sayso reads through plain transformers, in batches of one length behind their opening."""
    import torch

    if (path := FOLDER / f"hidden-{suite.manifest.suite_sha256[:16]}.npy").exists():
        return numpy.load(path)
    log("reading the hidden states")
    checkpoint, network = (
        open_checkpoint(ModelSettings(model=model)),
        releases.load_base(Path(releases.download(model))),
    )
    prompts = [
        checkpoint.prompts(Request(c.request["state"], (), operation="features"))[0].tokens for c in suite.cases()
    ]
    shared = next(at for at, column in enumerate(zip(*prompts, strict=False)) if len(set(column)) > 1)
    lengths, hidden = numpy.array(list(map(len, prompts))), numpy.zeros((len(prompts), network.config.hidden_size))
    with torch.inference_mode():
        opening = network.model(torch.tensor([prompts[0][:shared]]), use_cache=True).past_key_values
        for length in set(lengths):
            alike = numpy.flatnonzero(lengths == length)
            for rows in numpy.array_split(alike, len(alike) // 32 + 1):
                (past := copy.deepcopy(opening)).batch_repeat_interleave(len(rows))
                tokens = torch.tensor([prompts[row][shared:] for row in rows])
                hidden[rows] = network.model(tokens, past_key_values=past).last_hidden_state[:, -1]
    numpy.save(path, hidden.astype(numpy.float32))
    return numpy.load(path)


def gate(setup: Setup) -> str:
    """Each cell is without the gate and with it, at one threshold."""
    data, cells = Data.read(setup, ENCODER), []
    others = sayso.build_suite(pandas.DataFrame(rows_of(setup, "oos")).assign(label="none"), label="label")
    off_topic, every = _features(ENCODER, others), numpy.arange(len(data.labels))
    banking = pandas.read_csv(ROOT / "examples/banking.csv").rename(columns={"intent": "label"})
    is_new = numpy.isin(data.labels, numpy.random.default_rng(0).permutation(150)[:LEFT_OUT_INTENTS])

    def acts(fit: Fit, features: numpy.ndarray) -> list[float]:
        labels = numpy.zeros(len(features), int)
        return [_score(fit, features, labels, gated=gated).acts_on or 0 for gated in (False, True)]

    def measure(rows: TrainingSet, unfamiliar: numpy.ndarray = off_topic) -> list[float]:
        scored = (fitted := method.fit(rows, PROMISE)).roles.scored
        familiar = acts(fitted.fit, scored.inputs[scored.positions])
        return [*familiar, fitted.test.wrong_when_acting or 0, *acts(fitted.fit, unfamiliar)]

    seeds = [measure(data.training_set(banking, seed=seed)) for seed in range(SEEDS)]
    found = {
        "`examples/banking.csv`": seeds[0],
        f"the same, as the mean of {SEEDS} seeds": numpy.mean(seeds, axis=0),
        "CLINC150's validation rows": measure(data.training_set(data.frame(every), split="part")),
        f"those, less {LEFT_OUT_INTENTS} intents, which are then the unfamiliar rows": measure(
            data.training_set(data.frame(every[~is_new]), split="part"), data.features[is_new & ~data.is_fit]
        ),
    }
    for name, each in found.items():
        shares = [f"{share:.1%}" for share in each]
        cells.append((name, ", ".join(shares[:2]), shares[2], ", ".join(shares[3:])))
    headings = (
        "learned on",
        "acts on familiar rows, without and with the gate",
        "wrong among those",
        "on unfamiliar rows",
    )
    return f"{page.table(headings, cells)}\n\n{setup.describe(method=f'{ENCODER} in float32')}"


def promise(setup: Setup, resamples: int = RESAMPLES) -> str:
    """Each resample builds a suite and learns from it. The rows that are not in that suite judge the fit."""
    data, cells = Data.read(setup, ENCODER), []
    ways = {
        f"{DRAWN_ROWS} rows of {DRAWN_INTENTS} intents, both drawn at random": partial(_drawn, data, 1),
        "as many, each ten times": partial(_drawn, data, 10),
        f"the validation rows to fit on, and {TEST_ROWS:,} test rows": partial(_own_split, data, {}),
    }
    for number, (name, way) in enumerate(ways.items()):
        found = []
        for seed in range(resamples):
            rows, rest = way(numpy.random.default_rng([number, seed]))
            found.append(data.score(method.fit(rows, PROMISE).fit, rest))
        errors = [each.wrong_when_acting for each in found if each.acts_on]
        broken, acts_on = sum(e > PROMISE.max_error for e in errors), numpy.mean([e.acts_on or 0 for e in found])
        cells.append((name, f"{broken} of {resamples}", len(errors), f"{acts_on:.1%}", f"{numpy.mean(errors):.1%}"))
        log(str(cells[-1]))
    table = page.table(
        ("the suite", "resamples over 5% wrong", "with a threshold", "acts on", "wrong among those"), cells
    )
    return f"{table}\n\n{setup.describe(method=f'{ENCODER} in float32')}"


def _drawn(data: Data, copies: int, draw: numpy.random.Generator) -> tuple[TrainingSet, numpy.ndarray]:
    rows = numpy.flatnonzero(numpy.isin(data.labels, draw.permutation(len(data.intents))[:DRAWN_INTENTS]))
    chosen, rest = numpy.split(draw.permutation(rows), [DRAWN_ROWS])
    return data.training_set(data.frame(numpy.tile(chosen, copies))), rest


def _own_split(data: Data, heads: dict, draw: numpy.random.Generator) -> tuple[TrainingSet, numpy.ndarray]:
    """The head is learned from the same rows each time, and so `heads` keeps it."""
    chosen, rest = numpy.split(draw.permutation(numpy.flatnonzero(~data.is_fit)), [TEST_ROWS])
    rows = data.training_set(data.frame(numpy.append(numpy.flatnonzero(data.is_fit), chosen)), split="part")

    def estimator(blank: Fit, learned: Rows) -> tuple[Fit, dict[str, float]]:
        key = hashlib.sha256(learned.inputs[learned.positions].tobytes() + learned.labels.tobytes()).digest()
        return heads.get(key) or heads.setdefault(key, rows.estimator(blank, learned))

    return dataclasses.replace(rows, estimator=estimator), rest
