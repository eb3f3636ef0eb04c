"""The gate for unfamiliar states, on features that are drawn around known topics."""

import base64

import numpy
import pytest

from sayso.fitting import gates
from sayso.fitting.rows import Rows
from sayso.runtime.calibration.gate import Gate, unit

TOPICS = numpy.random.default_rng(0).normal(size=(40, 64))


def about(topics, seed, offset=0):
    """A language model's hidden states have a large `offset` in a few features, which is the same for all states."""
    features = TOPICS[topics] + 0.7 * numpy.random.default_rng(seed).normal(size=(len(topics), 64))
    features[:, :2] += offset
    return features.astype(numpy.float32)


def fitted(features, labels):
    gate = gates.fit(Rows.of(features, dict(enumerate(labels)), [""] * len(labels)))
    return Gate.model_validate_json(gate.model_dump_json())


@pytest.mark.parametrize("offset", [0, 300], ids=["encoder", "language model"])
@pytest.mark.parametrize(
    "label_of",
    [lambda t: t, lambda t: t == 0, lambda t: numpy.arange(len(t)) % 3, lambda t: numpy.arange(len(t)) // 2],
    ids=["choice", "noul", "a score that cuts across topics", "two rows for each option"],
)
def test_the_gate_refers_other_topics_and_few_of_its_own(label_of, offset):
    topics = numpy.random.default_rng(3).integers(20, size=1000)
    gate = fitted(about(topics, 1, offset), label_of(topics).astype(int))
    own, other = (gate.likeness(about(topics + shift, 2, offset), numpy.arange(1000)) >= gate.cut for shift in (0, 20))
    assert own.mean() > 0.96 and other.mean() < 0.05
    assert (list(map(gate.is_familiar, about(topics, 2, offset).tolist())) == own).mean() > 0.995


@pytest.mark.parametrize("counts", [[1] * 30, [40, 1], [40, 40, 2, 1, 1], [5] * 8, [200, 4]])
def test_every_mean_is_of_five_rows_or_more_so_none_is_a_rows_features(counts):
    labels = numpy.repeat(range(len(counts)), counts)
    # Each row has a feature of its own, so a mean shows which rows it is of.
    gate = fitted(numpy.eye(len(labels), dtype=numpy.float32), labels)
    means = numpy.frombuffer(base64.b64decode(gate.means), "<f2").reshape(-1, len(labels))
    assert (means > 0).sum(axis=1).min() >= 5 and ((means > 0).sum(axis=0) == 1).all()


@pytest.mark.parametrize("value", [0, 3.7])
def test_features_that_never_vary_are_familiar(value):
    features = numpy.full((40, 8), value, numpy.float32)
    assert fitted(features, numpy.arange(40) % 2).is_familiar(features[0])


@pytest.mark.parametrize("change", [{"feature_count": 5}, {"means": "not base64"}, {"means": "AHwAfAB8AHw="}])
def test_a_damaged_gate_is_refused(change):
    with pytest.raises(ValueError, match="validation error"):
        Gate(**Gate.around(unit(numpy.ones((3, 4))), 0.5).model_dump() | change)
