"""`sayso pick` on CLINC150: how many picked labels are worth 1,500 random ones."""

import tempfile
from pathlib import Path
from statistics import fmean

import pandas

import sayso
from benchmarks.learning import ENCODER, MODELS, rows_of
from benchmarks.setup import Setup, log

RANDOM_LABELS, ROUND = 1500, 100


def labels_needed(setup: Setup) -> str:
    """Every random label is fitted on. Of the picked ones, those drawn at random are counted and not fitted on."""
    train, test = (pandas.DataFrame(rows_of(setup, part)) for part in ("train", "test"))
    question = {"intent": {"type": "choice", "criteria": dict.fromkeys(sorted(set(train["label"])))}}
    label_of = dict(zip(train["text"], train["label"], strict=True))

    def accuracy(decider: sayso.Decider) -> float:
        decided = sayso.decide_table(test, question, decider)
        return float((decided["intent"] == test["label"]).mean())

    with tempfile.TemporaryDirectory() as name, sayso.Decider(MODELS[ENCODER]) as plain:

        def fitted(suite: sayso.Suite) -> sayso.Decider:
            (file := Path(name, "fits.json")).unlink(missing_ok=True)
            sayso.learn(suite, plain, sample=0, store=Path(name, "features")).save(file, force=True)
            return sayso.Decider(MODELS[ENCODER], calibration=str(file))

        scores = []
        for seed in range(setup.repeats):
            suite = sayso.build_suite(train, questions=question, rows=RANDOM_LABELS, fit_share=1, seed=seed)
            with fitted(suite) as decider:
                scores.append(accuracy(decider))
        goal, rounds = fmean(scores), []
        picks = sayso.pick(train, plain, n=ROUND, question=question)
        while True:
            rounds.append((frame := picks.to_frame()).assign(label=frame["text"].map(label_of)))
            with fitted(suite := sayso.build_suite(rounds, questions=question)) as decider:
                log(f"{suite.size} labels: {(reached := accuracy(decider)):.1%}, beside {goal:.1%}")
                if reached >= goal or suite.size >= RANDOM_LABELS:
                    break
                picks = sayso.pick(train, decider, n=ROUND, skip=suite)
    text = (
        f"With `sayso pick`, {suite.size:,} labels reach {reached:.1%}, and {suite.manifest.fit_rows:,} of them are "
        f"fitted on. {RANDOM_LABELS:,} random labels, all fitted on, reach {goal:.1%}."
    )
    method = f"{ENCODER}; rounds of {ROUND} from {len(train):,} rows, beside the mean of {setup.repeats} random draws"
    return f"{text}\n\n{setup.describe(method=method)}"
