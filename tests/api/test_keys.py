import httpx
import pytest

from sayso import SettingsError
from sayso.api import keys
from sayso.api.app import create_app
from sayso.settings import Settings
from tests import samples

BODY = {"state": "A box.", "questions": {"q": samples.noul()}}


@pytest.fixture
def file(tmp_path):
    (tmp_path / "keys").write_bytes(b"\xef\xbb\xbffirst\r\n# old\r\n\r\n  second  \n")
    return tmp_path / "keys"


@pytest.fixture
async def client(backend, file):
    app = create_app(backend, Settings(model="example/jade", api_keys_file=str(file)))
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://sayso") as client:
        yield client


async def status(client, authorization):
    return (await client.post("/v1/systemone", json=BODY, headers={"authorization": authorization})).status_code


@pytest.mark.parametrize("authorization", ["Bearer first", "bearer second"])
async def test_each_key_of_the_file_is_taken(client, authorization):
    assert await status(client, authorization) == 200


@pytest.mark.parametrize("authorization", ["", "Bearer ", "Bearer # old", "Bearer firs", "Basic first", b"Bearer \xff"])
async def test_anything_else_is_a_401(client, authorization):
    assert await status(client, authorization) == 401


async def test_a_key_is_checked_before_the_body_is_read_and_health_needs_none(client):
    read = []

    async def body():
        read.append(True)
        yield b"{}"

    response = await client.post("/v1/systemone", content=body())
    assert (response.status_code, response.headers["www-authenticate"], read) == (401, "Bearer", [])
    assert [(await client.get(path)).status_code for path in ("/v1/models", "/health")] == [401, 200]


async def test_keys_change_without_a_restart_and_an_emptied_file_admits_nobody(client, file, monkeypatch):
    monkeypatch.setattr(keys, "REREAD_SECONDS", 0)
    file.write_text("third")
    assert [await status(client, f"Bearer {key}") for key in ("first", "third")] == [401, 200]
    file.unlink()
    assert await status(client, "Bearer third") == 200
    file.write_text("")
    assert [await status(client, authorization) for authorization in ("Bearer third", "")] == [401, 401]


@pytest.mark.parametrize(("name", "phrase"), [("missing", "cannot read"), ("empty", "has no key")])
def test_a_file_without_keys_stops_the_start(tmp_path, name, phrase):
    (tmp_path / "empty").write_text("# none\n")
    with pytest.raises(SettingsError, match=phrase):
        keys.Keys(str(tmp_path / name))
