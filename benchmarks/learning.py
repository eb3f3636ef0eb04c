"""`sayso learn` on CLINC150: its accuracy beside scikit-learn's, and how well its threshold keeps its promise."""

import copy
import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy
from threadpoolctl import threadpool_limits

from benchmarks import page
from benchmarks.setup import Setup, log
from sayso import Decider
from sayso.core.decision import Request
from sayso.data.jobs import PinnedDecider, read_features
from sayso.data.suites.suite import Suite, open_suite
from sayso.fitting import heads, method, scores
from sayso.fitting.thresholds import Cut, Promise
from sayso.operation.settings import ModelSettings
from sayso.runtime.formats import open_checkpoint
from tests import releases
from tests.commands import ROOT, sayso

FOLDER = ROOT / ".cache/bench/clinc150"
MODELS = {"all-MiniLM-L6-v2": releases.MINILM, "SmolLM2-135M": releases.SMOL}
PROMISE = Promise(0.05, 0.1)
RESAMPLES = 200
LEFT_OUT_INTENTS = 30


def rows_of(setup: Setup, part: str) -> list[dict[str, str]]:
    if not setup.clinc150:
        raise SystemExit("This part needs --clinc150.")
    return [json.loads(line) for line in (setup.clinc150 / f"clinc150-{part}.jsonl").read_text().splitlines()]


def run(*args: object) -> str:
    if (done := sayso(*args)).returncode:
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

    @classmethod
    def read(cls, setup: Setup, name: str) -> "Data":
        """The features are kept on disk, as `sayso learn` keeps them, so a second part need not read them again."""
        suite = build_suite(setup)
        log(f"reading the features of {name}")
        with Decider(MODELS[name], engine="transformers") as decider:
            matrix = read_features(PinnedDecider.of(decider), suite, FOLDER / f"{name}.json.features").matrix
        labels = numpy.unique([case.labels["label"] for case in suite.cases()], return_inverse=True)[1]
        return cls(suite, matrix, labels, numpy.array([case.part == "fit" for case in suite.cases()]))

    def learn(self, rows: numpy.ndarray) -> "Answers":
        options, labels = numpy.unique(self.labels[rows], return_inverse=True)
        estimate, held_out = heads.fit(self.features[rows], labels, method.folds(labels), options=len(options))
        p = numpy.concatenate([p for _, p in estimate.probabilities(self.features, numpy.arange(len(self.labels)))])
        right = (options[p.argmax(axis=1)] == self.labels).astype(float)
        return Answers(p.max(axis=1), right, PROMISE.choose(*held_out()))


@dataclass(frozen=True, slots=True)
class Answers:
    """A head's answers to every row, and its threshold from cross-validation."""

    top: numpy.ndarray
    right: numpy.ndarray
    cut: Cut

    def acts(self, test: numpy.ndarray) -> numpy.ndarray:
        """Returns every row's `x_act`, if the suite's test part is these rows."""
        threshold = PROMISE.confirm(self.cut, self.top[test], self.right[test]).threshold
        return self.top >= (threshold.top if threshold else numpy.inf)

    def outcome(self, rest: numpy.ndarray, draw: numpy.random.Generator) -> tuple[bool, float, float]:
        """Takes a third of `rest` for the test part, and scores the other rows.

        Returns whether the promise broke, the share that was acted on, and that of the threshold that flatters.
        """
        test, scored = numpy.split(draw.permutation(numpy.flatnonzero(rest)), [rest.sum() // 3])
        acts, right = self.acts(test)[scored], self.right[scored]
        graded = scores.Graded(self.top[scored], right, *[numpy.zeros(len(right))] * 3)
        covered, accuracies = scores.coverage_curve(graded)
        flattering = covered[accuracies >= 1 - PROMISE.max_error].max(initial=0) / len(right)
        return (1 - right[acts]).sum() > PROMISE.max_error * acts.sum(), acts.mean(), flattering


def accuracy(setup: Setup) -> str:
    columns = []
    for name, model in MODELS.items():
        data, flags = Data.read(setup, name), ("--model", model, "--engine", "transformers", "--json")
        [report] = json.loads(
            run("learn", data.suite.folder, *flags, "--max-error", 0.05, "-o", FOLDER / f"{name}.json")
        )
        test, before = report["test"], report["sample_before"]
        is_unknown = numpy.isin(data.labels, numpy.random.default_rng(0).permutation(150)[:LEFT_OUT_INTENTS])
        acts = data.learn(data.is_fit & ~is_unknown).acts(~data.is_fit & ~is_unknown)
        columns.append(
            {
                "accuracy": f"{test['accuracy']:.1%}",
                "scikit-learn's, on the hidden state": f"{_rival(data, model):.1%}",
                "unlearned, on 50 of the rows": f"{before['accuracy']:.0%}" if before else "it refuses",
                "calibration error": f"{test['calibration_error']:.3f}",
                f"`x_act` is true for rows of {LEFT_OUT_INTENTS} intents that were left out": (
                    f"{acts[~data.is_fit & is_unknown].mean():.1%}"
                ),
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


def promise(setup: Setup) -> str:
    ways = ("the data set's own fit rows", "fit rows drawn from all")
    headings = ("model; fit rows", "resamples over 5% wrong", "acts on", "the threshold that flatters acts on", "ratio")
    table = page.Rows("learning-promise", headings, [f"{name}; {way}" for name in MODELS for way in ways])
    for name in MODELS:
        data, draw = Data.read(setup, name), numpy.random.default_rng(0)
        own, drawn = data.learn(data.is_fit), [draw.permutation(data.is_fit) for _ in range(RESAMPLES)]
        # A small fit leaves a core idle at times, so two run at once.
        with threadpool_limits(1), ThreadPoolExecutor(2) as threads:
            anew = list(threads.map(data.learn, drawn))
        outcomes = (
            (own.outcome(~data.is_fit, draw) for _ in range(RESAMPLES)),
            (each.outcome(~is_fit, draw) for each, is_fit in zip(anew, drawn, strict=True)),
        )
        for way, found in zip(ways, outcomes, strict=True):
            broken, ours, theirs = numpy.sum(list(found), axis=0) / [1, RESAMPLES, RESAMPLES]
            cells = [f"{broken:.0f} of {RESAMPLES}", f"{ours:.1%}", f"{theirs:.1%}", f"{ours / theirs:.0%}"]
            table.add(f"{name}; {way}", cells, setup.describe(method="the transformers engine in float32"))
            page.write("learning-promise", str(table))
            log(f"{name}; {way}: {cells}")
    return str(table)
