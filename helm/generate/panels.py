"""What the dashboards show."""

from dataclasses import dataclass

_SCOPE = 'namespace=~"$namespace", model=~"$model"'
_API = 'route=~"/v1/.*"'


@dataclass(frozen=True)
class Panel:
    title: str
    unit: str
    description: str
    # By legend.
    queries: dict[str, str]
    # One figure, not a graph.
    is_stat: bool = False


def series(metric: str, *filters: str) -> str:
    return f"{metric}{{{', '.join((_SCOPE, *filters))}}}"


def rate(metric: str, *filters: str, by: str = "") -> str:
    return f"sum by ({by}) (rate({series(metric, *filters)}[$__rate_interval]))"


def quantile(share: float, metric: str, *filters: str, by: str = "") -> str:
    return f"histogram_quantile({share}, {rate(f'{metric}_bucket', *filters, by=f'{by}, le' if by else 'le')})"


def or_zero(part: str, beside: str) -> str:
    """A counter has no series until it first counts. It is 0, not unknown, wherever `beside` has one."""
    return f"({part} or 0 * {beside})"


def share(part: str, whole: str) -> str:
    return f"{or_zero(part, whole)} / {whole}"


def hit_rate(by: str = "") -> str:
    computed = rate("sayso_computed_tokens_total", by=by)
    cached = or_zero(rate("sayso_cached_tokens_total", by=by), computed)
    return f"{cached} / ({cached} + {computed})"


_REQUESTS = rate("sayso_requests_total", _API)
_COMPUTED = rate("sayso_computed_tokens_total")
_COMPUTED_EACH = rate("sayso_computed_tokens_total", by="replica")
_SPARED = or_zero(rate("sayso_cached_tokens_total"), _COMPUTED)
_SPILLED = share(rate("sayso_routed_total", 'to="spilled"'), rate("sayso_routed_total"))
_READY = f"count({series('sayso_model_info')})"

OVERVIEW = (
    Panel("Requests", "reqps", "Calls to the API, whatever their outcome.", {"requests": _REQUESTS}, True),
    Panel(
        "Server errors",
        "percentunit",
        "The share of API calls that got a 5xx, overload included.",
        {"5xx": share(rate("sayso_requests_total", _API, 'status=~"5.."'), _REQUESTS)},
        True,
    ),
    Panel(
        "p99",
        "s",
        "The time within which 99% of answered calls left the gateway.",
        {"p99": quantile(0.99, "sayso_request_seconds", _API)},
        True,
    ),
    Panel("Ready replicas", "none", "Replicas that have loaded the model.", {"ready": f"{_READY} or vector(0)"}, True),
    Panel(
        "Traffic",
        "reqps",
        "Requests by route. Paths that do not exist count as other.",
        {"{{route}}": rate("sayso_requests_total", by="route")},
    ),
    Panel(
        "Errors",
        "reqps",
        "Refused and failed requests by status and error type. 499 is a client that left.",
        {"{{status}} {{error}}": rate("sayso_requests_total", 'status=~"[45].."', by="status, error")},
    ),
    Panel(
        "Latency",
        "s",
        "The gateway's time for answered API calls.",
        {f"p{p}": quantile(p / 100, "sayso_request_seconds", _API) for p in (50, 95, 99)},
    ),
    Panel(
        "Where the time goes, p95",
        "s",
        "queue is the way to a replica and back, preparation is tokenizing, and engine includes the engine's queue.",
        {"{{stage}}": quantile(0.95, "sayso_stage_seconds", by="stage")},
    ),
    Panel(
        "Replicas",
        "none",
        "wanted is the autoscaler's next step, before its delays and bounds.",
        {
            "ready": _READY,
            "wanted": f"sum(max by (namespace, job) ({series('sayso_replicas_wanted')}))",
            "maximum": f"sum(max by (namespace, job) ({series('sayso_replicas_max')}))",
        },
    ),
    Panel(
        "Questions",
        "cps",
        "Questions answered, by type.",
        {"{{type}}": rate("sayso_questions_total", by="type")},
    ),
    Panel(
        "Questions by fit",
        "cps",
        "A rise in none or type means that a client has reworded a question that had a fit of its own.",
        {"{{fit}}": rate("sayso_fitted_questions_total", by="fit")},
    ),
    Panel(
        "Median confidence",
        "percentunit",
        "A drop after no change to the model means that the traffic has changed.",
        {"{{type}}": quantile(0.5, "sayso_confidence", by="type")},
    ),
    Panel(
        "Models",
        "none",
        "Ready replicas by model and revision. Two lines for one model mean that a change is rolling out.",
        {"{{model}} {{revision}}": f"count by (model, revision) ({series('sayso_model_info')})"},
    ),
)

CACHE = (
    Panel(
        "Hit rate",
        "percentunit",
        "The share of all prompts' tokens that no engine had to compute.",
        {"hit rate": hit_rate()},
        True,
    ),
    Panel("Tokens saved", "cps", "Prompt tokens that came from a cache.", {"saved": _SPARED}, True),
    Panel("Spilled", "percentunit", "Requests answered away from their state's home.", {"spilled": _SPILLED}, True),
    Panel(
        "Imbalance",
        "none",
        "The busiest replica's computed tokens over the mean of the ready ones. 1 is even.",
        {"imbalance": f"max({_COMPUTED_EACH}) * {_READY} / {_COMPUTED}"},
        True,
    ),
    Panel(
        "Hit rate by replica",
        "percentunit",
        "A new replica starts low, until the states that moved to it have come by once.",
        {"all": hit_rate(), "{{replica}}": hit_rate("replica")},
    ),
    Panel(
        "Prompt tokens",
        "cps",
        "The same counts as the x-sayso-computed-tokens and x-sayso-cached-tokens headers.",
        {"computed": _COMPUTED, "saved": _SPARED},
    ),
    Panel(
        "Routing",
        "reqps",
        "A request spills when its home is overloaded or has failed, or when its state is hot enough to copy.",
        {"{{to}}": rate("sayso_routed_total", by="to")},
    ),
    Panel("Balance", "cps", "Tokens computed by each replica.", {"{{replica}}": _COMPUTED_EACH}),
    Panel(
        "Tokens in flight",
        "short",
        "Uncached tokens running or waiting on each replica. Autoscaling compares their mean with its target.",
        {"{{replica}}": f"sum by (replica) ({series('sayso_tokens_in_flight')})"},
    ),
    Panel(
        "KV cache use",
        "percentunit",
        "The share of vLLM's cache that running prompts hold. The rest keeps states for their next question.",
        {"{{ReplicaId}}": f"max by (ReplicaId) ({series('vllm_kv_cache_usage_perc')})"},
    ),
    Panel(
        "Engine calls",
        "cps",
        "A question takes one chunk for every 128 options. A prefix request caches a hybrid model's cold state.",
        {
            "chunks": rate("sayso_chunks_total"),
            "prefix requests": or_zero(rate("sayso_prefix_requests_total"), _COMPUTED),
        },
    ),
    Panel(
        "Exact repeats",
        "percentunit",
        "The share of questions that the repeat cache answered.",
        {"repeats": share(rate("sayso_repeat_hits_total"), rate("sayso_questions_total"))},
    ),
)

_BY_FIT = "model, fit"
_BY_ROUTE = "model, route, fit"

QUALITY = (
    Panel(
        "Share acted on",
        "percentunit",
        "The answers whose x_act is true, for each fit that has a threshold. The others are referred.",
        {
            "{{model}} {{fit}}": share(
                rate("sayso_fit_answers_total", 'act="true"', by=_BY_FIT),
                rate("sayso_fit_answers_total", 'act!="none"', by=_BY_FIT),
            )
        },
    ),
    Panel(
        "Share referred, by reason",
        "percentunit",
        "The answers whose x_act is false, by their x_refer. More unfamiliar ones mean traffic unlike the fit's rows.",
        {
            f"{{{{model}}}} {{{{fit}}}} {reason}": share(
                rate("sayso_fit_referrals_total", f'reason="{reason}"', by=_BY_FIT),
                rate("sayso_fit_answers_total", 'act!="none"', by=_BY_FIT),
            )
            for reason in ("unsure", "unfamiliar")
        },
    ),
    Panel(
        "Median confidence by fit",
        "percentunit",
        "A drop after no change to the model or the fit means that the traffic has changed.",
        {"{{model}} {{fit}}": quantile(0.5, "sayso_fit_confidence", by=_BY_FIT)},
    ),
    Panel(
        "Drift",
        "percentunit",
        "The share of a fit's latest answers that has moved from the mix of options in its suite, beyond chance.",
        {"{{model}} {{fit}}": f"avg by ({_BY_FIT}) ({series('sayso_fit_drift')})"},
    ),
    Panel(
        "Answers by fit",
        "cps",
        "A fit that stops answering has lost its traffic, or its question has been reworded.",
        {"{{model}} {{fit}}": rate("sayso_fit_answers_total", by=_BY_FIT)},
    ),
    Panel(
        "Shadow agreement",
        "percentunit",
        "How often a shadow's likeliest option was the live model's. model is the shadow; fit is the live answer's.",
        {
            "{{route}}: {{model}} {{fit}}": share(
                rate("sayso_shadow_answers_total", 'agrees="true"', by=_BY_ROUTE),
                rate("sayso_shadow_answers_total", by=_BY_ROUTE),
            )
        },
    ),
    Panel(
        "Shadowed states",
        "cps",
        "If many fail or are skipped, the agreement is that of the quiet moments only.",
        {"{{route}}: {{outcome}}": rate("sayso_shadowed_states_total", by="route, outcome")},
    ),
    Panel(
        "Questions by model",
        "cps",
        "The answers that clients got, which shows a canary's share and what a cascade sends on.",
        {"{{model}}": rate("sayso_questions_total", by="model")},
    ),
    Panel(
        "Tokens by tenant",
        "cps",
        "The input tokens of each tenant that a key names.",
        {"{{tenant}} {{model}}": rate("sayso_tenant_tokens_total", 'kind="input"', by="tenant, model")},
    ),
)
