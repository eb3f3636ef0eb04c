"""`promtool test rules` on the rules that the chart renders."""

import shutil

import pytest
import yaml

from tests.commands import ROOT
from tests.helm.chart import CHART, EVERYTHING, EXAMPLES, render, run

SCOPE = {"job": "sayso", "namespace": "prod", "model": "m"}
API = 'route="/v1/systemone"'
# One sample a minute. For two hours all is well; then comes an hour of whatever a case says.
HEALTHY = {
    **{f'sayso_model_info{{replica="{replica}"}}': "1x180" for replica in "abcd"},
    "sayso_replicas_wanted{}": "4x180",
    "sayso_replicas_max{}": "4x180",
    f'sayso_requests_total{{{API}, status="200", error="none"}}': "0+900x180",
    f'sayso_requests_total{{{API}, status="529", error="overloaded"}}': "0+9x180",
    f'sayso_requests_total{{{API}, status="400", error="max_tokens_exceeded"}}': "0+9x180",
    'sayso_requests_total{route="/health", status="503", error="unavailable"}': "0+900x180",
    f'sayso_request_seconds_bucket{{{API}, le="1"}}': "0+900x180",
    f'sayso_request_seconds_bucket{{{API}, le="5"}}': "0+900x180",
    f'sayso_request_seconds_bucket{{{API}, le="+Inf"}}': "0+900x180",
    'sayso_computed_tokens_total{replica="a"}': "0+60000x180",
    'sayso_cached_tokens_total{replica="a"}': "0+240000x180",
}


def then(part, step):
    """The healthy counter that has `part` in its name, growing by `step` in the last hour."""
    [(name, values)] = [item for item in HEALTHY.items() if part in item[0]]
    usual = int(values.removeprefix("0+").removesuffix("x180"))
    return {name: f"0+{usual}x119 {120 * usual}+{step}x60"}


GONE = {name: "1x120 stale" for name in HEALTHY if "model_info" in name}
CASES = {
    "healthy": ({}, None),
    "no replica": (GONE, "SaysoNoReadyReplica"),
    "nothing scraped": (GONE | {"sayso_replicas_wanted{}": "4x120 stale"}, "SaysoNoReadyReplica"),
    "scaled to zero": (GONE | {"sayso_replicas_wanted{}": "4x120 0x60"}, None),
    "errors": (then("529", 91), "SaysoErrors"),
    "slow": (then('le="1"', 450), "SaysoSlow"),
    "too long": (then("max_tokens", 91), "SaysoTooLong"),
    "hit rate collapsed": (then("cached", 15000), "SaysoHitRateCollapsed"),
    "nothing cached any more": (
        {'sayso_cached_tokens_total{replica="a"}': "0+240000x120 stale"},
        "SaysoHitRateCollapsed",
    ),
    "hit rate always low": ({'sayso_cached_tokens_total{replica="a"}': "0+100x180"}, None),
    "quiet": (then("cached", 0) | then("computed", 100), None),
    "no GPU for one": (dict([next(iter(GONE.items()))]), "SaysoReplicasMissing"),
    "at the maximum": ({"sayso_replicas_wanted{}": "4x120 5x60"}, "SaysoAtMaximum"),
    "another model is down": ({'sayso_replicas_wanted{model="other"}': "0x120 1x60"}, "SaysoModelDown"),
    "another model is at zero": ({'sayso_replicas_wanted{model="other"}': "0x180"}, None),
    "drift": ({'sayso_fit_drift{fit="learned:team"}': "0.05x115 0.2x65"}, "SaysoDrift"),
    "a broken file": ({'sayso_change_refused{of="fits"}': "0x120 1x60"}, "SaysoChangeRefused"),
}


@pytest.fixture(scope="module")
def rules():
    return render("-f", EXAMPLES["jade-autoscaled"])["PrometheusRule"][0]["spec"]


def test_each_fault_fires_its_alert_and_no_other(rules, tmp_path):
    assert {rule.get("alert") for rule in rules["groups"][0]["rules"]} == {alert for _, alert in CASES.values()}

    def scoped(series):
        labels = ", ".join(f'{name}="{value}"' for name, value in SCOPE.items() if f"{name}=" not in series)
        return series.replace("{", f"{{{labels}, ")

    def firing(time, alert):
        expected = [{"labels": f'{{alertname="{alert}", job="sayso", namespace="prod"}}', "value": 1}] if alert else []
        query = 'count by (alertname, job, namespace) (ALERTS{alertstate="firing"})'
        return {"expr": query, "eval_time": time, "exp_samples": expected}

    tests = [
        {
            "name": name,
            "interval": "1m",
            "input_series": [
                {"series": scoped(series), "values": values} for series, values in (HEALTHY | changes).items()
            ],
            "promql_expr_test": [firing("120m", None), firing("150m", alert)],
        }
        for name, (changes, alert) in CASES.items()
    ]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rules))
    (tmp_path / "tests.yaml").write_text(yaml.safe_dump({"rule_files": ["rules.yaml"], "tests": tests}))
    assert "SUCCESS" in run("promtool", "test", "rules", tmp_path / "tests.yaml").stdout


def test_the_values_set_the_latency_and_leave_alerts_out():
    [group] = render("-f", EVERYTHING)["PrometheusRule"][0]["spec"]["groups"]
    alerts = {rule.get("alert"): rule["expr"] for rule in group["rules"]}
    assert alerts["SaysoSlow"].endswith("> 0.25")
    assert "SaysoTooLong" not in alerts
    assert not any('job="sayso"' in expression for expression in alerts.values())


def test_every_alert_has_its_row_in_the_manual(rules):
    manual = (ROOT / "docs/operations.md").read_text()
    assert [r for r in rules["groups"][0]["rules"] if "alert" in r and f"| `{r['alert']}` |" not in manual] == []


def test_the_config_for_one_machine_is_valid(tmp_path):
    shutil.copytree(CHART, tmp_path / "helm/sayso")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / "examples/ray-token").write_text("token")
    assert "rules found" in run("promtool", "check", "config", tmp_path / "examples/prometheus.yml").stdout
