import pytest

from sayso.errors import SettingsError
from sayso.operation.settings import Settings

APP = "https://app.example.com"
PREFLIGHT = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,content-type"}


@pytest.mark.parametrize(
    ("settings", "allowed"),
    [
        ({}, None),
        ({"cors_origins": "https://other.example.com"}, None),
        ({"cors_origins": "http://localhost:3000, HTTPS://App.Example.com:443/"}, APP),
        ({"cors_origins": "*"}, "*"),
    ],
)
async def test_only_a_listed_origin_may_ask_and_read_errors(client, backend, allowed):
    backend.error = RuntimeError("a bug")
    preflight = await client.options("/v1/systemone", headers={"origin": APP, **PREFLIGHT})
    failure = await client.get("/v1/models", headers={"origin": APP})
    assert (preflight.is_success, failure.status_code) == (bool(allowed), 500)
    assert [reply.headers.get("access-control-allow-origin") for reply in (preflight, failure)] == [allowed] * 2


@pytest.mark.parametrize("origin", ["app.example.com", f"{APP}/page", "https://*.example.com"])
def test_what_no_browser_would_send_as_its_origin_is_refused(origin):
    with pytest.raises(SettingsError, match="cors_origins: should be like"):
        Settings.parse({"model": "m", "cors_origins": origin})
