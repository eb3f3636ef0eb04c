"""A catalog's settings and its routes, without any model."""

import dataclasses
import random
from collections import Counter

import pytest

from sayso.core.decision import Image, Request
from sayso.errors import ResourceError, SettingsError
from sayso.operation.settings import Settings
from sayso.runtime.replica.quality import drift
from sayso.server.catalog import routes
from sayso.server.catalog.routes import Route
from sayso_cluster.sizing import check_total_gpus, shared_out, size

MODELS = {"a": {"model": "example/a"}, "b": {"model": "example/b", "replicas": "0:3", "dtype": "float16"}}
REQUESTS = [Request(f"Ticket {number}", ()) for number in range(4000)]


def ways(**weights):
    return list(map(Route(split=weights).first_model, REQUESTS))


def test_a_split_follows_its_weights_and_a_rising_weight_moves_states_only_to_its_model():
    before, after = ways(a=70, b=20, c=10), ways(c=10, b=60, a=70)
    shares = {model: count / len(REQUESTS) for model, count in Counter(before).items()}
    assert shares == pytest.approx({"a": 0.7, "b": 0.2, "c": 0.1}, abs=0.025)
    assert {new for old, new in zip(before, after, strict=True) if old != new} == {"b"}
    assert set(ways(a=0, b=0.5)) == {"b"}


def test_a_states_way_depends_on_no_tenant_key_or_placeholder():
    def with_image(number, placeholder):
        return Request(f"See {placeholder}", (), images=(Image("", placeholder, b"", bytes([number]), 1),))

    way = Route(split={"a": 1, "b": 1}).first_model
    assert all(way(each) == way(dataclasses.replace(each, tenant="t", cache_key="k")) for each in REQUESTS[:50])
    found = [[way(with_image(number, name)) for number in range(50)] for name in ("<x>", "<y>")]
    assert found[0] == found[1] and set(found[0]) == {"a", "b"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "should be a map"),
        ("r: !!bool x", "Cannot read the routes file"),
        ("r: [", "Cannot read the routes file"),
        ("r: a\nr: b", "has the key r twice"),
        ("r: c", "Route r names 'c', and the models are a, b"),
        ("a: b", "has a model's name"),
        ("r: {}", "Route r: should have exactly one of"),
        ("r: {model: a, split: {a: 1}}", "exactly one of"),
        ("r: {cascade: [a, b], shadow: a}", "a shadow goes only with model"),
        ("r: {model: a, shadow: a}", "names one model twice"),
        ("r: {cascade: [a]}", "at least two"),
        ("r: {split: {a: 0}}", "a weight above 0"),
        ("r: {split: {a: -1, b: 2}}", "split.a"),
        ("r: {split: {a: .nan}}", "split.a"),
        ("r: {split: {a: 10%}}", "split.a"),
        ("r: {modle: a}", "modle"),
        ("no: a", "a name is text"),
        ("other: a", "Setting default_model is r"),
    ],
)
def test_a_broken_routes_file_is_refused_with_its_cause(tmp_path, text, message):
    (tmp_path / "routes.yaml").write_text(text)
    with pytest.raises(SettingsError, match=message):
        routes.parse(tmp_path / "routes.yaml", ["a", "b"], "r")


def test_a_setting_beside_the_models_is_their_default_and_they_share_the_cores():
    models = shared_out(Settings.parse({"models": MODELS, "dtype": "float32"}), cores=8)
    found = [(own.name, own.dtype, own.replica_bounds, own.cpus_per_replica) for own in models.values()]
    assert found == [("a", "float32", (1, 1), 2), ("b", "float16", (0, 3), 2)]
    with pytest.raises(ResourceError, match="start on 2 in all, and 1 found"):
        check_total_gpus([size(own, 1, 8) for own in models.values()], 1)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"models": MODELS, "model": "m"}, "model cannot stand beside models"),
        ({"models": MODELS, "calibration": "f"}, "calibration cannot stand beside models"),
        ({"models": {"none": {"model": "m"}}}, "cannot be named none"),
        ({"models": MODELS, "cluster": False}, "Model 'b': Setting replicas asks for several"),
        ({"models": {"a": {}}}, "Model 'a': No model was given"),
        ({"models": {"a": {"model": "m", "port": 1}}}, "port is the whole server's"),
        ({"models": {"a": {"model": "m", "dtyp": "x"}}}, "Model 'a': Unknown setting dtyp .did you mean dtype"),
        ({"models": {"a b": {"model": "m"}}}, "a name is text of"),
        ({"models": {f"m{n}": {"model": "m"} for n in range(65)}}, "at most 64"),
        ({"model": "m", "routes_file": "r"}, "routes_file needs models"),
        ({"model": "m", "traces_url": "collector:4318"}, "should be like http"),
    ],
)
def test_a_mistake_in_a_catalog_is_refused_with_its_model(values, message):
    with pytest.raises(SettingsError, match=message):
        Settings.parse(values)


@pytest.mark.parametrize(
    ("text", "key"), [("models:\n  a: {model: x}\n  a: {model: y}", "a"), ("model: x\nport: 1\nport: 2", "port")]
)
def test_a_model_or_a_setting_that_is_listed_twice_is_not_dropped(tmp_path, text, key):
    (tmp_path / "sayso.yaml").write_text(text)
    with pytest.raises(SettingsError, match=f"the key {key} twice"):
        Settings.gather({}, tmp_path / "sayso.yaml")


@pytest.mark.parametrize("options", [2, 10, 150])
def test_drift_is_near_zero_for_the_same_traffic_and_finds_a_third_that_has_moved(options):
    draw, names = random.Random(options), list(map(str, range(options)))
    expected = Counter(draw.choices(names, k=3000))
    assert drift(expected, Counter(draw.choices(names, k=1000))) < 0.04
    assert 0.15 < drift(expected, Counter(draw.choices(names, k=667)) + Counter({"new": 333})) < 0.34
