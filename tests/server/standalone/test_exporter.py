"""What each key sees at /metrics."""

import pytest

from sayso.operation import metrics
from sayso.server.keys import Keys
from sayso.server.standalone.exporter import Exporter

NAMES = ["acme", "bolt", "small", "large", "split", "/v1/decide"]


@pytest.mark.parametrize(
    ("options", "hidden"),
    [
        (None, []),
        ("", ["acme", "bolt"]),
        ("tenant=acme", ["bolt"]),
        ("tenant=acme models=small", ["bolt", "large", "split"]),
        ("tenant=bolt models=small,split", ["acme", "large"]),
    ],
)
def test_a_key_sees_no_other_tenant_and_no_model_or_route_that_it_may_not_ask(tmp_path, options, hidden):
    exporter = Exporter()
    small, large = exporter.recorder("small"), exporter.recorder("large")
    small(metrics.TENANT_TOKENS, 5, "acme", "input"), small(metrics.TENANT_TOKENS, 7, "bolt", "input")
    small(metrics.REQUESTS, 1, "/v1/decide", "200", "none"), small(metrics.PASSED_OVER, 1, "split", "too_long")
    large(metrics.REQUEST_SECONDS, 0.1, "/v1/decide")
    (tmp_path / "keys").write_text(f"key {options or ''}\n")
    key = None if options is None else Keys(str(tmp_path / "keys")).check("key")
    text = exporter.exposition(key).decode()
    assert [name for name in NAMES if f'="{name}"' not in text] == hidden
