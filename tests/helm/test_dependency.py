"""The chart as a dependency of another, in a release named shop."""

import shutil

import pytest
import yaml

from tests.helm.chart import CATALOG, CHART, EVERYTHING, LEAST, run

SMALL = {"image": {"repository": "sayso"}, "model": {"name": "example/model"}, "allowNoKey": True}


@pytest.fixture
def objects(tmp_path):
    def objects(dependencies, values):
        shutil.copytree(CHART, tmp_path / "charts/sayso")
        dependencies = [{"name": "sayso", "version": "*"} | each for each in dependencies]
        chart = {"apiVersion": "v2", "name": "shop", "version": "1.0.0", "dependencies": dependencies}
        (tmp_path / "Chart.yaml").write_text(yaml.safe_dump(chart))
        (tmp_path / "values.yaml").write_text(yaml.safe_dump(values))
        return list(filter(None, yaml.safe_load_all(run("helm", "template", "shop", tmp_path).stdout)))

    return objects


def services(objects):
    return sorted(each["metadata"]["name"] for each in objects if each["kind"] == "RayService")


@pytest.mark.parametrize("is_on", [True, False])
@pytest.mark.parametrize("switch", ["condition", "tags", "global"])
def test_the_parent_turns_it_on_and_off(objects, switch, is_on):
    dependency, values = {
        "condition": ({"condition": "sayso.enabled"}, {"sayso": SMALL | {"enabled": is_on}}),
        "tags": ({"condition": "sayso.enabled", "tags": ["models"]}, {"tags": {"models": is_on}}),
        "global": ({"condition": "global.models"}, {"global": {"models": is_on, "imageRegistry": "other"}}),
    }[switch]
    assert services(objects([dependency], {"sayso": SMALL} | values)) == (["shop"] if is_on else [])


def test_two_aliases_share_no_object_and_select_only_their_own_pods(objects):
    one, several = (yaml.safe_load(path.read_text()) for path in (EVERYTHING, CATALOG))
    values = {
        "triage": one | {"nameOverride": "shop-triage"},
        "spamFilter": several | {"image": SMALL["image"], "nameOverride": "shop-spam-filter"},
    }
    found = objects([{"alias": alias} for alias in values], values)
    assert services(found) == ["shop-spam-filter", "shop-triage"]
    assert len({(each["kind"], each["metadata"]["name"]) for each in found}) == len(found)
    for each in found:
        own = "shop-triage" if each["metadata"]["name"].startswith("shop-triage") else "shop-spam-filter"
        labels = [line.split()[-1] for line in yaml.safe_dump(each).splitlines() if "kubernetes.io/instance:" in line]
        assert set(labels) == {own}, each["kind"]


def test_without_a_parent_enabled_false_is_refused_and_not_ignored():
    assert "parent chart" in run("helm", "template", CHART, *LEAST, "--set", "enabled=false", check=False).stderr
