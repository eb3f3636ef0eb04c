"""A real Prometheus, set up as its operator would from the chart's PodMonitor and PrometheusRule."""

import json
import re
from contextlib import contextmanager, suppress

import httpx
import yaml

from tests.commands import free_port
from tests.helm.chart import CHART, eventually, running


def queries_of(*boards):
    panels = [p for board in boards for p in json.loads((CHART / f"dashboards/{board}.json").read_text())["panels"]]
    return {f"{panel['title']}: {t['legendFormat']}": t["expr"] for panel in panels for t in panel["targets"]}


QUERIES = queries_of("overview", "cache")
# These need fits, a shadow and a named tenant.
QUALITY_QUERIES = queries_of("quality")


def in_prometheus_words(relabellings):
    return [{re.sub("[A-Z]", r"_\g<0>", key).lower(): value for key, value in r.items()} for r in relabellings]


def scrape_job(monitor, token):
    """The job lacks only its targets."""
    [endpoint] = monitor["spec"]["podMetricsEndpoints"]
    return {
        "job_name": "podMonitor/prod/sayso/0",
        "authorization": {"type": endpoint["authorization"]["type"], "credentials": token},
        "relabel_configs": in_prometheus_words(endpoint["relabelings"]),
        "metric_relabel_configs": in_prometheus_words(endpoint["metricRelabelings"]),
    }


@contextmanager
def running_prometheus(folder, job, rule, interval="2s", model="tiny"):
    """Yields a function that runs a query, with the dashboards' variables set to `model` in `prod`."""
    port, every = free_port(), {"scrape_interval": interval, "evaluation_interval": interval}
    (folder / "rules.yaml").write_text(yaml.safe_dump(rule["spec"]))
    config = {"global": every, "rule_files": ["rules.yaml"], "scrape_configs": [job]}
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))

    def query(expression):
        for name, value in {"$namespace": "prod", "$model": model, "$__rate_interval": "10m"}.items():
            expression = expression.replace(name, value)
        with suppress(httpx.TransportError):
            response = http.post(f"http://127.0.0.1:{port}/api/v1/query", data={"query": expression})
            if response.status_code != 503:
                return [(r["metric"], float(r["value"][1])) for r in response.json()["data"]["result"]]
        return []

    flags = (f"--config.file={folder}/prometheus.yaml", f"--storage.tsdb.path={folder}/data")
    with (
        running("prometheus", *flags, f"--web.listen-address=127.0.0.1:{port}", log=folder / "prometheus.log"),
        httpx.Client(trust_env=False) as http,
    ):
        eventually(lambda: query("sayso_model_info"), (folder / "prometheus.log").read_text)
        yield query
