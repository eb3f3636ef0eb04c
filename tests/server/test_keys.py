import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import httpx
import pytest

from sayso import SettingsError
from sayso.errors import AuthenticationError, RateLimitError
from sayso.operation import reloading
from sayso.operation.settings import Settings
from sayso.server import keys
from sayso_cluster.launch.preflight import check_keys
from tests import samples
from tests.scripted import until
from tests.server.conftest import app_for

BODY = {"state": "A box.", "questions": {"q": samples.noul()}}


@pytest.fixture
def file(tmp_path):
    (tmp_path / "keys").write_bytes(b"\xef\xbb\xbffirst\r\n# old\r\n\r\n  second  \n")
    return tmp_path / "keys"


@pytest.fixture
async def client(backend, file, monkeypatch):
    monkeypatch.setattr(reloading, "LOOK_SECONDS", 0.01)
    app = app_for(backend, Settings(model="example/jade", api_keys_file=str(file)))
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://sayso") as client:
        yield client


@pytest.fixture
def change(file, caplog):
    async def change(text):
        caplog.clear()
        file.unlink() if text is None else file.write_text(text)
        await until(lambda: "The new keys are" in caplog.text)

    return change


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


async def test_keys_change_without_a_restart_and_an_emptied_file_admits_nobody(client, change):
    await change("third\n")
    assert [await status(client, f"Bearer {key}") for key in ("first", "third")] == [401, 200]
    await change(None)
    assert await status(client, "Bearer third") == 200
    await change("")
    assert [await status(client, authorization) for authorization in ("Bearer third", "")] == [401, 401]


@pytest.fixture
def look(monkeypatch):
    """Holds the reloader at each pause. Awaiting the result lets it take one look, and returns the pause's length."""
    paused, resumed = asyncio.Queue(), asyncio.Queue()

    async def sleep(seconds):
        paused.put_nowait(seconds)
        await resumed.get()

    async def look():
        seconds = await paused.get()
        resumed.put_nowait(None)
        await until(paused.qsize)
        return seconds

    monkeypatch.setattr(reloading, "asyncio", SimpleNamespace(**vars(asyncio) | {"sleep": sleep}))
    return look


async def test_a_file_that_is_being_rewritten_locks_nobody_out(look, client, file):
    for text in ("", "fir", "first\n", "first\nthird\n"):
        file.write_text(text)
        await look()
        assert await status(client, "Bearer first") == 200


async def test_a_removed_key_stops_working_within_two_seconds_while_every_thread_is_busy(look, file):
    loop, ring, is_over, waited = asyncio.get_running_loop(), keys.Keys(str(file)), threading.Event(), 0
    loop.set_default_executor(ThreadPoolExecutor(1))
    loop.run_in_executor(None, is_over.wait)
    ring.reloader.watch()
    file.write_text("second\n")
    try:
        with pytest.raises(AuthenticationError):
            while (waited := waited + await look()) < 2:
                ring.check("first")
    finally:
        is_over.set()


@pytest.mark.parametrize(("name", "phrase"), [("missing", "cannot read"), ("empty", "has no key")])
def test_a_file_without_keys_stops_the_start(tmp_path, name, phrase):
    (tmp_path / "empty").write_text("# none\n")
    with pytest.raises(SettingsError, match=phrase):
        keys.Keys(str(tmp_path / name))


@pytest.mark.parametrize("line", ["secret rate=0", "secret fast", "secret priority=low priority=low", "rate=5 secret"])
def test_a_broken_line_stops_the_start_unquoted_and_in_a_running_server_loses_only_its_key(file, line):
    file.write_text(f"first\n{line}")
    with pytest.raises(SettingsError, match="line 2") as refused:
        keys.Keys(str(file))
    assert "secret" not in str(refused.value)
    assert keys.Keys(str(file), strict=False).check("first")


def test_a_host_beyond_loopback_needs_a_key_or_the_flag(monkeypatch, file):
    with pytest.raises(SettingsError, match="--allow-no-key"):
        check_keys(Settings(model="m", host="0.0.0.0"))
    for way in ({"host": "::1"}, {"allow_no_key": True}, {"api_keys_file": str(file)}):
        check_keys(Settings(**{"model": "m", "host": "0.0.0.0"} | way))
    monkeypatch.setenv(keys.VARIABLE, "one, two priority=low")
    check_keys(Settings(model="m", host="0.0.0.0"))
    both = keys.Keys(str(file), keys.from_environment())
    assert [both.check(key).low_priority for key in ("one", "two", "first")] == [False, True, False]
    monkeypatch.setenv(keys.VARIABLE, "")
    with pytest.raises(SettingsError, match="has no key"):
        check_keys(Settings(model="m"))


@pytest.mark.parametrize("rate", [0.5, 1, 20])
def test_a_key_gets_its_rate_and_a_seconds_burst(file, monkeypatch, rate):
    file.write_text(f"first rate={rate}")
    ring, taken = keys.Keys(str(file)), 0
    for tick in range(1000):
        monkeypatch.setattr(keys, "time", SimpleNamespace(monotonic=lambda tick=tick: tick / 100))
        with suppress(RateLimitError):
            ring.spend(ring.check("first"))
            taken += 1
    assert taken == 10 * rate + max(1, rate) - 1


async def test_a_key_over_its_rate_gets_a_429_and_others_do_not(client, change):
    await change("first rate=0.001\nsecond")
    assert [await status(client, f"Bearer {key}") for key in ("first", "second", "second")] == [200] * 3
    response = await client.post("/v1/systemone", json=BODY, headers={"authorization": "Bearer first"})
    assert response.status_code == 429 and 900 < int(response.headers["retry-after"]) <= 1000


async def test_no_cache_shows_one_tenant_anothers_state_and_a_tenants_keys_share(client, change):
    await change("first\nsecond\nold tenant=acme\nnew tenant=acme\n")

    async def computed(key, question):
        body = {"state": samples.words(300, 0), "questions": {"q": question}}
        response = await client.post("/v1/systemone", json=body, headers={"authorization": f"Bearer {key}"})
        return int(response.headers["x-sayso-computed-tokens"])

    [cold] = {await computed(key, samples.noul()) for key in ("first", "second", "old")}
    assert await computed("new", samples.noul()) == 0
    assert await computed("new", samples.score()) < cold - 250
