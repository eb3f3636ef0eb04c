"""Every metric, defined once. Each also has the label `model`, and no label holds a client's text."""

import logging
from dataclasses import dataclass
from typing import Literal, Protocol

from sayso.core.decision import Result


@dataclass(frozen=True, slots=True, eq=False)
class Metric:
    name: str
    kind: Literal["counter", "gauge", "histogram"]
    labels: tuple[str, ...]
    help: str
    buckets: tuple[float, ...] = ()


class Recorder(Protocol):
    def __call__(self, metric: Metric, value: float, /, *labels: str) -> None:
        """Adds to a counter, sets a gauge or observes into a histogram."""


# Ray forgets a gauge that has not been set for two of its 10 s reports.
GAUGE_SECONDS = 5.0
_MOST_LABELS = 100
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2, 3.5, 5, 10, 30, 60, 300)
_SHARES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 1)

TABLE = (
    REQUESTS := Metric(
        "sayso_requests_total",
        "counter",
        ("route", "status", "error"),
        "HTTP requests. error is the error_type, or none; status 499 is a client that left.",
    ),
    REQUEST_SECONDS := Metric(
        "sayso_request_seconds", "histogram", ("route",), "The gateway's time for an answered request.", _SECONDS
    ),
    STAGE_SECONDS := Metric(
        "sayso_stage_seconds",
        "histogram",
        ("stage",),
        "A request's time in each stage: queue (the way to a replica and back), preparation (tokenizing), "
        "waiting (for its turn on the replica) and engine.",
        _SECONDS,
    ),
    FAILED_STATES := Metric(
        "sayso_failed_states_total", "counter", (), "States that have an error in their place in a batch's response."
    ),
    QUESTIONS := Metric("sayso_questions_total", "counter", ("type",), "Questions answered."),
    FITTED_QUESTIONS := Metric(
        "sayso_fitted_questions_total",
        "counter",
        ("fit",),
        "Questions answered, by their fit: learned, one for the question, one for its type, or none.",
    ),
    CONFIDENCE := Metric(
        "sayso_confidence",
        "histogram",
        ("type",),
        "The answers' confidence. A noul counts as a choice between two options.",
        _SHARES,
    ),
    FIT_ANSWERS := Metric(
        "sayso_fit_answers_total",
        "counter",
        ("fit", "act"),
        "Answers by their x_fit and x_act. act is none if the fit has no threshold.",
    ),
    FIT_REFERRALS := Metric(
        "sayso_fit_referrals_total",
        "counter",
        ("fit", "reason"),
        "Answers that may not be acted on, by their x_fit and their x_refer: unsure or unfamiliar.",
    ),
    FIT_CONFIDENCE := Metric("sayso_fit_confidence", "histogram", ("fit",), "The confidence of each fit.", _SHARES),
    FIT_DRIFT := Metric(
        "sayso_fit_drift",
        "gauge",
        ("fit",),
        "The share of a replica's latest answers that has moved from the fit's own mix of options, beyond chance.",
    ),
    SHADOWED_STATES := Metric(
        "sayso_shadowed_states_total",
        "counter",
        ("route", "outcome"),
        "States that a shadow answered or failed, or that were skipped because it was behind.",
    ),
    SHADOW_ANSWERS := Metric(
        "sayso_shadow_answers_total",
        "counter",
        ("route", "fit", "agrees"),
        "A shadow's answers, by whether its likeliest option was the live model's. fit is the live answer's.",
    ),
    PASSED_OVER := Metric(
        "sayso_passed_over_total",
        "counter",
        ("route", "cause"),
        "States that a route's model refused as too_long or unsupported, and that went to its next model.",
    ),
    TENANT_TOKENS := Metric(
        "sayso_tenant_tokens_total",
        "counter",
        ("tenant", "kind"),
        "The tokens of each tenant that a key names: input as in usage, and computed as in the response header.",
    ),
    CHANGE_REFUSED := Metric(
        "sayso_change_refused",
        "gauge",
        ("of",),
        "1 while new fits, routes or keys are refused, and the old ones are in use.",
    ),
    DECISION_LOG_LINES := Metric(
        "sayso_decision_log_lines_total",
        "counter",
        ("outcome",),
        "Lines of the decision log: written, lost, or deleted to make room.",
    ),
    ROUTED := Metric(
        "sayso_routed_total", "counter", ("to",), "Requests answered at their state's home, spilled, or placed by_load."
    ),
    COMPUTED_TOKENS := Metric(
        "sayso_computed_tokens_total", "counter", ("replica",), "Prompt tokens computed, as in the response header."
    ),
    CACHED_TOKENS := Metric(
        "sayso_cached_tokens_total", "counter", ("replica",), "Prompt tokens spared, as in the response header."
    ),
    CHUNKS := Metric("sayso_chunks_total", "counter", ("replica",), "Engine calls for a question's labels."),
    PREFIX_REQUESTS := Metric(
        "sayso_prefix_requests_total", "counter", ("replica",), "Engine calls that put a state in the cache."
    ),
    REPEAT_HITS := Metric(
        "sayso_repeat_hits_total", "counter", ("replica",), "Questions answered from the repeat cache."
    ),
    ESTIMATED_LABELS := Metric(
        "sayso_estimated_labels_total",
        "counter",
        ("replica",),
        "Labels that llama-server left out, and that were estimated.",
    ),
    ENGINE_FAULTS := Metric(
        "sayso_engine_faults_total",
        "counter",
        ("outcome",),
        "Faults by outcome. A request was recovered, moved to another replica, blamed on its input, or banned for "
        "crashing two replicas. An engine was quarantined or stalled.",
    ),
    TOKENS_IN_FLIGHT := Metric(
        "sayso_tokens_in_flight", "gauge", ("replica",), "Uncached tokens running or waiting; the mean over 5 s."
    ),
    MODEL_INFO := Metric(
        "sayso_model_info", "gauge", ("replica", "revision", "format", "engine"), "1 for each replica that is ready."
    ),
    REPLICAS_WANTED := Metric(
        "sayso_replicas_wanted", "gauge", (), "The autoscaler's next step, before its delays and bounds."
    ),
    REPLICAS_MAX := Metric("sayso_replicas_max", "gauge", (), "The autoscaler's upper bound."),
)


class BoundedLabels:
    """Lets the first hundred names be labels, and calls any further one `other`."""

    def __init__(self) -> None:
        self._names: set[str] = set()

    def __call__(self, name: str) -> str:
        if len(self._names) < _MOST_LABELS:
            self._names.add(name)
        return name if name in self._names else "other"


def discard(metric: Metric, value: float, /, *labels: str) -> None:
    """The recorder for when nothing collects metrics."""


def record_work(record: Recorder, result: Result) -> None:
    """What a replica did for one request."""
    usage, work = result.usage, result.work
    record(STAGE_SECONDS, work.preparation_seconds, "preparation")
    record(STAGE_SECONDS, work.waiting_seconds, "waiting")
    record(STAGE_SECONDS, work.engine_seconds, "engine")
    for metric, count in (
        (COMPUTED_TOKENS, usage.computed_tokens),
        (CACHED_TOKENS, usage.cached_tokens),
        (CHUNKS, work.chunks),
        (PREFIX_REQUESTS, work.prefix_requests),
        (REPEAT_HITS, work.repeat_hits),
        (ESTIMATED_LABELS, result.estimated_labels),
    ):
        record(metric, count, result.replica)


def record_routing(record: Recorder, result: Result, seconds: float, to: str) -> None:
    """What a gateway saw of one request, which took `seconds` there and back."""
    work = result.work
    record(STAGE_SECONDS, seconds - work.preparation_seconds - work.waiting_seconds - work.engine_seconds, "queue")
    record(ROUTED, 1, to)


def record_fault(record: Recorder, outcome: str, cause: object) -> None:
    record(ENGINE_FAULTS, 1, outcome)
    logging.getLogger("sayso").warning("Engine fault (%s): %s", outcome, cause)
