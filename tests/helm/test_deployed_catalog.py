"""A catalog's rendered Serve config on a local Ray, and a real Prometheus that scrapes it."""

import json
import secrets
import sys

import pytest

from tests import catalogs
from tests.commands import ROOT, alive, free_port, listening
from tests.helm.chart import EXAMPLES, eventually, pods, render, variables
from tests.helm.kuberay import applied
from tests.helm.prometheus import QUALITY_QUERIES, running_prometheus, scrape_job

pytestmark = pytest.mark.long


def test_fits_routes_and_one_model_change_while_the_rest_runs_on(llama, oracle_for, open_checkpoint, tmp_path):
    def release(canary=0, temperature=2, **next_settings):
        fits, own = catalogs.fits_text(open_checkpoint(llama), temperature), {"model": str(llama)}
        values = {
            "model": {"name": "", "revision": ""},
            "models": {"current": own | {"calibration": fits}, "next": own | next_settings},
            "defaultModel": "live",
            "routes": catalogs.routes(canary),
            "settings": {"engine": "transformers"},
            "monitoring": {"enabled": True},
            "secrets": {"rayToken": "ray"},
        }
        (tmp_path / "values.json").write_text(json.dumps(values))
        objects = render("-f", EXAMPLES["cpu-trial"], "-f", tmp_path / "values.json")
        (tmp_path / "next.yaml").write_text(objects["RayService"][0]["spec"]["serveConfigV2"])
        (tmp_path / "next.yaml").replace(config)
        return objects

    config, metrics_port, token = tmp_path / "serve.yaml", free_port(), secrets.token_hex(32)
    (tmp_path / "token").write_text(token)
    objects = release()
    env = variables(pods(objects)["gateway"]["spec"]["containers"][0])
    env |= {"RAY_AUTH_TOKEN_PATH": tmp_path / "token", "SAYSO_API_KEYS": "any tenant=support"}
    job = scrape_job(objects["PodMonitor"][0], token)
    job["static_configs"] = [{"targets": [f"127.0.0.1:{metrics_port}"], "labels": {"namespace": "prod"}}]
    with (
        listening([sys.executable, "-m", "tests.helm.kuberay", config, metrics_port], "Applied", ROOT, **env) as server,
        running_prometheus(tmp_path, job, objects["PrometheusRule"][0], model=".*") as prometheus,
    ):
        processes = server.named("ServeReplica:")
        assert len(processes) == 3
        with catalogs.asking(server.post, oracle_for(llama)) as seen:
            eventually(lambda: seen[-1:] == [("current", 2)])
            release(temperature=3)
            eventually(lambda: seen[-1] == ("current", 3))
            release(canary=100, temperature=3)
            eventually(lambda: seen[-1] == ("next", 1))

            def empty_panels():
                catalogs.fill_panels(server.post)
                return [name for name, query in QUALITY_QUERIES.items() if not prometheus(f"({query}) >= 0")]

            eventually(lambda: not empty_panels(), empty_panels, period=5)
            assert [value for _, value in prometheus("max(sayso_change_refused)")] == [0]
            release(temperature=3)
            eventually(lambda: seen[-1] == ("current", 3))
            assert alive(processes) == processes

            release(temperature=3, context_limit=2048)
            server.wait_for(applied(config.read_text()))
            assert len(alive(processes)) == 2
        [card] = [card for card in server.get("/v1/models").json()["models"] if card["name"] == "next"]
        assert card["x_provenance"]["context_limit_tokens"] == 2048
