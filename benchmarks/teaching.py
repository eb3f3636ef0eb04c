"""`sayso learn` on CLINC150 with a few labels for each option, and with a teacher's answers in place of labels."""

import dataclasses
import time
from concurrent.futures import ThreadPoolExecutor

import numpy
import pandas

import sayso
from benchmarks import page
from benchmarks.learning import ENCODER, FOLDER, Data, rows_of
from benchmarks.setup import Setup, log
from sayso.fitting import heads, method
from tests import releases

LABELS_FOR_EACH, DRAWS = (1, 2, 5), 5
TEACHER, MAX_ERROR = "sentence-transformers/all-mpnet-base-v2", 0.02
# A model of 27B parameters takes about so long for a state on a GPU.
PACE_SECONDS, PACED_STATES = 0.054, 1500


def few_labels(setup: Setup) -> str:
    """The labelled rows are drawn from the validation rows, and every test row scores the fit."""
    data, cells = Data.read(setup, ENCODER), []
    by_intent = [numpy.flatnonzero(data.is_fit & (data.labels == at)) for at in range(len(data.intents))]
    for count in LABELS_FOR_EACH:
        found = []
        for draw in map(numpy.random.default_rng, range(DRAWS)):
            chosen = numpy.concatenate([draw.permutation(own)[:count] for own in by_intent])
            rows = data.training_set(data.frame(chosen), fit_share=1)
            fits = (method.fit(each, None).fit for each in (dataclasses.replace(rows, estimator=heads.fit), rows))
            found.append([data.score(fit, numpy.flatnonzero(~data.is_fit)).accuracy for fit in fits])
        without, named = numpy.array(found).T
        cells.append((count, f"{without.mean():.1%}", f"{named.mean():.1%}", f"{named.min():.1%} to {named.max():.1%}"))
        log(str(cells[-1]))
    table = page.table(("labels for each intent", "accuracy without the names", "with them", "its range"), cells)
    return f"{table}\n\n{setup.describe(method=f'{ENCODER} in float32; the mean of {DRAWS} draws')}"


def cascade(setup: Setup, model: str = TEACHER) -> str:
    """The teacher is fitted on the validation rows, and labels the training rows, which it has not seen."""
    labelled, export, test = (pandas.DataFrame(rows_of(setup, part)) for part in ("val", "train", "test"))
    suite, small_model = sayso.build_suite(labelled, label="label"), releases.download(releases.MINILM)
    (folder := FOLDER / "teaching").mkdir(parents=True, exist_ok=True)
    log("fitting the teacher")
    with sayso.Decider(model) as unfitted:
        sayso.learn(suite, unfitted, store=folder / "teacher.features").save(folder / "teacher.json", force=True)
    with sayso.Decider(model, calibration=str(folder / "teacher.json")) as teacher:
        log("teaching")
        with sayso.Decider(small_model) as unfitted:
            taught = {"teacher": teacher, "questions": suite.questions, "store": folder / "small.features"}
            fits = sayso.learn(export[["text"]], unfitted, max_error=MAX_ERROR, **taught)
        fits.save(folder / "small.json", force=True)
        theirs = numpy.array([each.answers["label"].choice for each in teacher.decide_many(test.text, suite.questions)])
    with sayso.Decider(small_model, calibration=str(folder / "small.json"), repeat_cache_mib=0) as small:
        answers = [each.answers["label"] for each in small.decide_many(test.text, suite.questions)]
        speedup = _paced_speedup(small, test.text.sample(min(PACED_STATES, len(test)), random_state=0), suite.questions)
    acts, ours = numpy.array([bool(each.x_act) for each in answers]), numpy.array([each.choice for each in answers])
    text = (
        f"Taught by {model.rpartition('/')[2]}, {ENCODER} refers {1 - acts.mean():.1%} of the test rows, and differs "
        f"from it on {(ours != theirs)[acts].mean():.1%} of the rest. The cascade's accuracy is "
        f"{(numpy.where(acts, ours, theirs) == test.label).mean():.1%}, and the teacher's "
        f"{(theirs == test.label).mean():.1%}. It answers {speedup:.1f}× as many states a second as a teacher that "
        f"takes {1000 * PACE_SECONDS:.0f} ms."
    )
    return f"{text}\n\n{setup.describe(method=f'`max_error={MAX_ERROR}`; for the speed, a sleep is the teacher')}"


def _paced_speedup(small: sayso.Decider, states: pandas.Series, questions: dict) -> float:
    """The teacher takes one state at a time, while the small model goes on."""
    began = time.perf_counter()
    with ThreadPoolExecutor(1) as teacher:
        for decision in small.decide_each({"state": state, "questions": questions} for state in states):
            if not decision.answers["label"].x_act:
                teacher.submit(time.sleep, PACE_SECONDS)
    return len(states) * PACE_SECONDS / (time.perf_counter() - began)
