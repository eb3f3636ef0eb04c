"""A catalog of the models `current` and `next` under load, while its fit and its routes change."""

import itertools
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from sayso.operation import metrics
from sayso.runtime.calibration.file import Threshold
from tests import samples
from tests.fitting.parts import file_for, fit_for
from tests.oracle import FLOAT32, agrees, vector

# A server has these only with fits, routes, tenants or a decision log. The tests of those features check them.
OPTIONAL_METRICS = {
    *(metrics.FIT_ANSWERS, metrics.FIT_REFERRALS, metrics.FIT_CONFIDENCE, metrics.FIT_DRIFT, metrics.CHANGE_REFUSED),
    *(metrics.SHADOWED_STATES, metrics.SHADOW_ANSWERS, metrics.PASSED_OVER),
    *(metrics.TENANT_TOKENS, metrics.DECISION_LOG_LINES),
}

QUESTIONS = {"late": samples.noul(), "topic": samples.choice(3)}
STATES = [samples.words(4 + seed, seed) for seed in range(6)]
# An answer without a fit has the first.
TEMPERATURES = (1, 2, 3)


def fits_text(checkpoint, temperature):
    more = {"temperature": temperature, "threshold": Threshold(top=0.5, max_error=0.1, risk=0.1)}
    fits = fit_for("late", QUESTIONS["late"], mix={"true": 50, "false": 50}, **more)
    return file_for(checkpoint, fits, fit_for("topic", QUESTIONS["topic"], **more))


def routes(canary):
    return {
        "live": {"split": {"current": 100 - canary, "next": canary}},
        "trial": {"model": "current", "shadow": "next"},
    }


def tempered(p, temperature):
    weights = [each ** (1 / temperature) for each in p]
    return [weight / math.fsum(weights) for weight in weights]


@contextmanager
def asking(post, current, following=None):
    """Asks the route `live` throughout the block. The arguments after `post` are the two models' oracles.

    Yields a list that grows by each response's model and its fit's temperature. All of a response's answers must
    agree with that model's oracle at that one temperature.
    """
    oracles, seen, stop = {"current": current, "next": following or current}, [], threading.Event()
    expected = {
        (model, state): [oracle.probabilities(state, question) for question in QUESTIONS.values()]
        for model, oracle in oracles.items()
        for state in STATES
    }

    def temperature_of(state, result):
        pairs = list(zip(result["answers"].values(), expected[result["model"], state], strict=True))
        found = [t for t in TEMPERATURES if all(agrees(vector(a), tempered(p, t), FLOAT32) for a, p in pairs)]
        assert len(found) == 1, result
        return found[0]

    def ask_until_stopped(in_batches):
        for state in itertools.takewhile(lambda _: not stop.wait(0.1), itertools.cycle(STATES)):
            path, body = ("/batch", {"states": STATES}) if in_batches else ("", {"state": state})
            reply = post(f"/v1/systemone{path}", model="live", questions=QUESTIONS, **body)
            assert reply is not None and reply.status_code == 200, reply and reply.text
            pairs = zip(STATES, reply.json()["results"], strict=True) if in_batches else [(state, reply.json())]
            found = {(result["model"], temperature_of(each, result)) for each, result in pairs}
            assert len(found) == len(dict(found)), f"One model gave a batch two fits: {found}"
            seen.append(min(found))

    with ThreadPoolExecutor(2) as pool:
        running = [pool.submit(ask_until_stopped, in_batches) for in_batches in (False, True)]
        try:
            yield seen
        finally:
            stop.set()
            for client in running:
                client.result()


def fill_panels(post):
    """Gives every panel of the quality dashboard something to show."""
    assert post("/v1/systemone/batch", model="trial", states=STATES * 40, questions=QUESTIONS).status_code == 200
