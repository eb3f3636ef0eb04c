"""`sayso learn` on a set, with NLU++'s requests to a hotel: its micro-F1 beside scikit-learn's, and its promise."""

import sys
from pathlib import Path

import numpy

import sayso
from benchmarks import page
from benchmarks.learning import ENCODER, MODELS, RESAMPLES
from benchmarks.setup import Setup, log
from sayso.data.jobs import PinnedDecider, read_features
from sayso.fitting import method
from sayso.fitting.from_suite import Learnable
from sayso.fitting.rows import TrainingSet
from sayso.fitting.thresholds import Promise
from tests.commands import ROOT

STORE = ROOT / ".cache/bench/hotels.features"
PROMISE = Promise(0.2, 0.1)
# Tuning scikit-learn is slow, so it is compared on the first few resamples.
COMPARED = 5


def measure(setup: Setup, path: Path | None = None, resamples: int = RESAMPLES) -> str:
    """A resample is the whole file, split with another seed. Its test rows choose nothing, and judge the fit."""
    if not path:
        raise SystemExit("This part needs --hotels.")
    compared, promised = [], []
    with sayso.Decider(MODELS[ENCODER], engine="transformers", dtype="float32") as decider:
        for seed in range(resamples):
            found = Learnable.of(sayso.build_suite(path, label="intents", seed=seed))
            rows = found.sets[0].reading(read_features(PinnedDecider.of(decider), found.states, STORE).matrix, ())
            promised.append(method.fit(rows, PROMISE).test)
            if seed < COMPARED:
                ours = method.fit(rows, None).test
                compared.append([ours.micro_f1, ours.accuracy, *_rivals(rows)])
                log(str(compared[-1]))
    names = "Sayso", "scikit-learn's one-against-rest", "the same, with C tuned"
    means = numpy.mean(compared, axis=0).reshape(-1, 2)
    rows = [(name, f"{f1:.3f}", f"{right:.1%}") for name, (f1, right) in zip(names, means, strict=True)]
    scores = page.table((f"mean of {len(compared)} resamples", "micro-F1", "whole sets right"), rows)
    acts, errors = [each.acts_on or 0 for each in promised], [e.wrong_when_acting for e in promised if e.acts_on]
    log(f"the default seed acts on {acts[0]:.1%}, and {len(errors)} resamples have a threshold")
    promise = (
        f"With `--max-error {PROMISE.max_error}` it acts on {numpy.mean(acts):.1%} of the rows, and is wrong on "
        f"{numpy.mean(errors):.1%} of those. {sum(error > PROMISE.max_error for error in errors)} of {resamples} "
        "resamples exceed the bound."
    )
    return f"{scores}\n\n{promise}\n\n{setup.describe(method=f'{ENCODER} in float32')}"


def _rivals(rows: TrainingSet) -> list[float]:
    """Returns micro-F1 and the share of right sets, untuned and then tuned by five folds."""
    sys.path.append(str(ROOT / ".cache/scikit-learn"))
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import accuracy_score, f1_score
    from sklearn.model_selection import GridSearchCV
    from sklearn.multiclass import OneVsRestClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    plain = make_pipeline(StandardScaler(), OneVsRestClassifier(LogisticRegression(max_iter=1000)))
    grid, found = {"onevsrestclassifier__estimator__C": [0.01, 0.1, 1, 10, 100]}, []
    fit, test = (part.inputs[part.positions] for part in (rows.fit, rows.test))
    for rival in (plain, GridSearchCV(plain, grid, scoring="f1_micro")):
        given = rival.fit(fit, rows.fit.sets).predict(test)
        found += [f1_score(rows.test.sets, given, average="micro"), accuracy_score(rows.test.sets, given)]
    return found
