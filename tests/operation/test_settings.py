import pytest

from sayso import SettingsError
from sayso.operation.settings import Settings
from tests.commands import ROOT


def test_flags_win_over_variables_and_those_over_the_file(tmp_path, monkeypatch):
    config = tmp_path / "sayso.yaml"
    config.write_text("model: from/file\nport: 1\nreplicas: 1\ngateways: 3\n")
    monkeypatch.setenv("SAYSO_PORT", "2")
    monkeypatch.setenv("SAYSO_REPLICAS", "2")
    monkeypatch.setenv("SAYSO_ENGINE_ARGS", '{"seed": 1}')
    settings = Settings.gather({"port": 3}, config)
    assert (settings.model, settings.port, settings.replicas, settings.gateways) == ("from/file", 3, 2, 3)
    assert settings.engine_args == {"seed": 1}


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("model: m\nreplica: 2", r"Unknown setting replica \(did you mean replicas\?\)"),
        ("modle: m", r"Unknown setting modle \(did you mean model\?\)"),
        ("model: m\nreplicas: 0", "Setting replicas: should be a number from 1"),
        ("model: m\nreplicas: 4:1", "Setting replicas: the minimum is above the maximum"),
        ("model: m\nreplicas: 1-4", "MIN:MAX"),
        ("model: m\nengine: fast", "Setting engine: .*'vllm'"),
        ("port: 80", "No model was given.*decider.*JADE"),
        ("- model", "should be a YAML or JSON map"),
        ("model: [", "Cannot read the config file"),
    ],
)
def test_a_bad_config_file_names_the_cause(tmp_path, text, reason):
    (tmp_path / "sayso.yaml").write_text(text)
    with pytest.raises(SettingsError, match=reason):
        Settings.gather({}, tmp_path / "sayso.yaml")


@pytest.mark.parametrize(("text", "bounds"), [("3", (3, 3)), ("1:4", (1, 4)), ("'0:2'", (0, 2)), (":4", (1, 4))])
def test_replicas_are_a_count_or_a_range_and_never_a_number_in_base_60(tmp_path, text, bounds):
    (tmp_path / "sayso.yaml").write_text(f"model: m\nreplicas: {text}")
    assert Settings.gather({}, tmp_path / "sayso.yaml").replica_bounds == bounds


def test_a_misspelt_variable_is_refused(monkeypatch):
    monkeypatch.setenv("SAYSO_CONTEXT_LIMT", "5")
    with pytest.raises(SettingsError, match="did you mean SAYSO_CONTEXT_LIMIT"):
        Settings.gather({"model": "m"})


def test_the_variables_of_a_kubernetes_service_named_sayso_are_no_settings(monkeypatch):
    for name in ("PORT", "PORT_8000_TCP", "SERVICE_HOST", "SERVICE_PORT"):
        monkeypatch.setenv(f"SAYSO_{name}", "tcp://10.0.0.1:80")
    assert Settings.gather({"model": "m"}).port == 8000


def test_every_setting_is_documented():
    page = (ROOT / "docs/settings.md").read_text()
    assert [name for name in Settings.model_fields if f"| `{name}` |" not in page] == []


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ({"engine": "vllm-http"}, "needs engine_url"),
        ({"engine_url": "a:1"}, "needs the engine vllm-http or llama-server"),
        ({"engine": "llama-server", "engine_url": "ftp://a"}, "should be like"),
        ({"engine": "llama-server", "engine_url": "a:port"}, "engine_url"),
        ({"engine": "llama-server", "engine_url": "me:secret@a"}, "no user or password"),
        ({"engine": "llama-server", "engine_url": ["a:1", "http://a:1/v1/"]}, "one server twice"),
        ({"engine": "llama-server", "engine_url": "a:1", "replicas": "1:2"}, "each server is one replica"),
        ({"engine": "llama-server", "engine_url": "a:1", "dtype": "float32"}, "A server keeps its own"),
        ({"engine": "llama-server", "engine_url": "a:1,b:1", "cluster": False}, "only a cluster"),
        ({"cluster": False, "replicas": 2}, "only a cluster"),
        ({"cluster": False, "haproxy": True}, "haproxy is for a cluster"),
    ],
)
def test_settings_that_cannot_go_together_are_refused(values, reason):
    with pytest.raises(SettingsError, match=reason) as refused:
        Settings.parse({"model": "m", **values})
    assert "secret" not in str(refused.value)


def test_a_variable_lists_servers_with_commas(monkeypatch):
    monkeypatch.setenv("SAYSO_ENGINE_URL", "a:1, https://b/v1")
    assert Settings.gather({"model": "m", "engine": "vllm-http"}).engine_url == ["http://a:1", "https://b"]
