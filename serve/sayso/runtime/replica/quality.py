"""What each fit decides in production: how often it may be acted on, how sure it is, and how its answers drift."""

import math
from collections import Counter, deque
from collections.abc import Mapping, Sequence

from sayso.core.answers import confidence, worded
from sayso.core.decision import Request, Result
from sayso.operation import metrics
from sayso.runtime.calibration.fits import LoadedFit

# The drift is that of a fit's latest answers on this replica. With too few of them there is none.
LATEST_ANSWERS = 1000
FEWEST_ANSWERS = 200
_ACTS = {True: "true", False: "false", None: "none"}
# A fit's name and its id. Fits for different wordings may have one name.
_FitId = tuple[str, str | None]


def drift(expected: Mapping[str, int], seen: Mapping[str, int]) -> float:
    """Returns the share of answers that have moved to other options, less the share that chance alone would move.

    The first is the total variation distance. The second is its mean for two samples of these sizes from one mix.
    """
    m, n, distance, chance = sum(expected.values()), sum(seen.values()), 0.0, 0.0
    for option in expected.keys() | seen.keys():
        before, now = expected.get(option, 0), seen.get(option, 0)
        share = (before + now) / (m + n)
        distance += abs(before / m - now / n) / 2
        chance += math.sqrt(2 / math.pi * share * (1 - share) * (1 / m + 1 / n)) / 2
    return max(0.0, distance - chance)


class Quality:
    def __init__(self, record: metrics.Recorder) -> None:
        self._record, self._label = record, metrics.BoundedLabels()
        self._mixes: Mapping[_FitId, Mapping[str, int]] = {}
        self._latest: dict[_FitId, deque[str]] = {}

    def expect(self, fits: Sequence[LoadedFit]) -> None:
        """Takes the fits that are now served. One that has changed starts its count anew."""
        mixes: Mapping[_FitId, Mapping[str, int]]
        mixes = {(each.name, each.id): each.fit.mix for each in fits if each.fit.mix}
        for name, digest in [key for key in self._latest if mixes.get(key) != self._mixes[key]]:
            del self._latest[name, digest]
            self._record(metrics.FIT_DRIFT, 0, name)
        self._mixes = mixes

    def add(self, request: Request, result: Result) -> None:
        for question, p, verdict in zip(worded(request, result), result.probabilities, result.verdicts, strict=True):
            if not verdict.fit:
                continue
            label = self._label(verdict.fit)
            self._record(metrics.FIT_ANSWERS, 1, label, _ACTS[verdict.act])
            if verdict.refer:
                self._record(metrics.FIT_REFERRALS, 1, label, verdict.refer)
            self._record(metrics.FIT_CONFIDENCE, confidence(question.kind, p), label)
            # A cascade sends on only the hard states, whose mix is not the traffic's.
            if (key := (label, verdict.fit_id)) in self._mixes and not request.is_referred:
                top = list(question.options)[p.index(max(p))]
                self._latest.setdefault(key, deque(maxlen=LATEST_ANSWERS)).append(top)

    def report(self) -> None:
        """Of several fits with one name, the one that has drifted most is reported."""
        worst: dict[str, float] = {}
        for (name, digest), latest in self._latest.items():
            if len(latest) >= FEWEST_ANSWERS:
                worst[name] = max(worst.get(name, 0.0), drift(self._mixes[name, digest], Counter(latest)))
        for name, share in worst.items():
            self._record(metrics.FIT_DRIFT, share, name)
