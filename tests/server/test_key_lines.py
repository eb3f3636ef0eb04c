"""A keys file that is caught half written."""

import asyncio
import random

import pytest

from sayso import SettingsError
from sayso.errors import AuthenticationError
from sayso.server import keys

OPTIONS = [
    ("tenant=acme", "tenant=acme2"),
    ("rate=5", "rate=50"),
    ("priority=low",),
    ("models=large", "models=large-v2", "models=small,large-v2"),
]
A, B, C = (letter * 32 for letter in "abc")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "keys"


class Keys(keys.Keys):
    """It takes up each new version of its file at once, as if every step of a writer had lasted long."""

    def __init__(self, path, **options):
        super().__init__(path, **options)
        self.version = self._look()

    def _look(self):
        return self.reloader.source.stat().st_ino, self.reloader.source.read_bytes()

    def check(self, given):
        if self.version != (version := self._look()):
            self.version = version
            asyncio.run(self.reloader.apply(self.reloader.source))
        return super().check(given)


def overwrite(file, text):
    file.write_bytes(text.encode())


def replace(file, text):
    """Swaps a link, as the kubelet does for a Secret."""
    (target := file.with_name(f"version-{len(list(file.parent.iterdir()))}")).write_bytes(text.encode())
    (link := file.with_name("link")).symlink_to(target)
    link.replace(file)


def started(file, text):
    overwrite(file, text)
    return Keys(str(file))


def grant(ring, secret):
    try:
        return ring.check(secret)
    except AuthenticationError:
        return None


def grants(file, text):
    """Returns what a server that starts on the whole file gives each word in it."""
    ring = started(file.with_name("whole"), text)
    return {word: key for word in text.removeprefix("\ufeff").split() if (key := grant(ring, word))}


def line(draw, secret=None):
    options = [draw.choice(values) for values in draw.sample(OPTIONS, draw.randint(0, len(OPTIONS)))]
    secret = secret or draw.randbytes(draw.choice([2, 8, 16])).hex()
    return draw.choice([" ", "  ", "\t"]).join([secret, *options]) + draw.choice(["", "", " ", " # note"])


@pytest.mark.parametrize("seed", range(6))
def test_no_cut_of_an_edited_file_grants_what_neither_whole_file_does(file, seed):
    draw = random.Random(seed)
    old = [line(draw) for _ in range(3)]
    new = [*draw.sample(old[1:], draw.randint(0, 2)), line(draw, old[0].split()[0]), line(draw), "# A comment."]
    draw.shuffle(new)
    start, end = draw.choice(["", "\ufeff"]), draw.choice(["\n", "\r\n"])
    old, new = (start + end.join(each) + end for each in (old, new))
    before, after = grants(file, old), grants(file, new)
    # One server sees every step of a slow writer, and each of the others sees a single cut.
    follower = started(file, old)
    for size in range(len(new.encode()) + 1):
        (own := file.with_name("own")).write_bytes(old.encode())
        fresh = Keys(str(own))
        for ring, path in ((follower, file), (fresh, own)):
            path.write_bytes(cut := new.encode()[:size])
            for secret in {*before, *after, *cut.decode("latin-1").split()[-1:]}:
                assert grant(ring, secret) in (None, before.get(secret), after.get(secret)), cut
    assert {secret: key for secret in before | after if (key := grant(follower, secret))} == after


@pytest.mark.parametrize("write", [overwrite, replace])
@pytest.mark.parametrize("seed", range(4))
def test_no_cut_of_a_value_without_a_final_newline_grants_more(file, seed, write):
    draw = random.Random(seed)
    text = "\n".join(line(draw) for _ in range(3))
    whole, ring = grants(file, text), started(file, text)
    for size in draw.sample(range(len(text)), len(text)):
        write(file, text[:size])
        for secret in {*whole, *text[:size].split()[-1:]}:
            if key := grant(ring, secret):
                full = whole[secret]
                assert (key.tenant, key.low_priority) == (full.tenant, full.low_priority)
                assert (key.rate or 1e9) <= (full.rate or 1e9)
                assert key.models <= full.models and bool(key.models) == bool(full.models)
        write(file, text)
        assert {secret: grant(ring, secret) for secret in whole} == whole


@pytest.mark.parametrize("write", [overwrite, replace])
@pytest.mark.parametrize("cut", ["b", B, f"{B} mod", f"{B} models=sm"])
def test_a_cut_is_logged_once_without_the_key_and_leaves_that_key_as_it_was(file, caplog, write, cut):
    ring = started(file, f"{A}\n{B} models=small\n{C}\n")
    write(file, f"{A}\n{cut}")
    assert grant(ring, B).models == {"small"} and grant(ring, A) and not grant(ring, "b")
    assert caplog.text.count("line 2 looks cut short") == 1 and B not in caplog.text


@pytest.mark.parametrize("write", [overwrite, replace])
@pytest.mark.parametrize("end", ["", "\n"])
@pytest.mark.parametrize("left", [[A, B], [A, C], [B, C], [A], []])
def test_removing_whole_keys_takes_effect_with_or_without_a_final_newline(file, caplog, write, end, left):
    ring = started(file, "\n".join(f"{key} rate=5" for key in (A, B, C)) + end)
    write(file, "\n".join(f"{key} rate=5" for key in left))
    assert [key for key in (A, B, C) if grant(ring, key)] == left and not caplog.text


@pytest.mark.parametrize("write", [overwrite, replace])
def test_a_key_that_stood_after_a_refused_line_is_removed(file, write):
    ring = started(file, f"{A} tenant=acme priority=low\n{B} tenant=beta")
    write(file, f"{A} tenant=acme")
    assert grant(ring, A).low_priority and not grant(ring, B)


def test_a_key_is_removed_even_by_a_change_whose_last_line_is_refused(file):
    ring = started(file, f"{A}\n{B}\n")
    overwrite(file, f"{B}\n{C}")
    assert [key for key in (A, B, C) if grant(ring, key)] == [B]
    overwrite(file, f"{B}\n{C}\n")
    assert grant(ring, C)


@pytest.mark.parametrize(("write", "end"), [(overwrite, ""), (replace, ""), (replace, "\n")])
def test_a_secret_without_a_final_newline_can_be_rotated_and_narrowed(file, caplog, write, end):
    ring = started(file, A + end)
    for text in (f"{A}\n{B}", B, f"{C} rate=100", f"{C} rate=10", f"{C} rate=10 models=a,b", f"{C} rate=10 models=a"):
        write(file, text)
        assert {key: found for key in (A, B, C) if (found := grant(ring, key))} == grants(file, text)
    assert not caplog.text


def test_a_server_that_starts_on_a_cut_file_takes_no_short_start_of_a_key(file):
    with pytest.raises(SettingsError, match="line 2 looks cut short"):
        started(file, f"{A}\nb")
    assert not grant(Keys(str(file), strict=False), "b")
