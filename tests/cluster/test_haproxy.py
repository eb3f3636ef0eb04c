"""When `sayso serve` runs Ray's HAProxy mode."""

import sys
import tempfile

import pytest

from sayso.errors import ResourceError
from sayso.operation.settings import Settings
from sayso_cluster.launch import haproxy


@pytest.mark.parametrize(
    ("platform", "folder", "reason", "warnings"),
    [
        ("linux", "/scratch/alice/job_12345", "at most 23 characters", 1),
        ("linux", "/tmp/my files", "TMPDIR", 1),
        ("darwin", "/tmp", "only on Linux", 0),
    ],
)
def test_what_rules_haproxy_out_turns_the_default_off_and_refuses_the_flag(
    monkeypatch, caplog, platform, folder, reason, warnings
):
    default, asked, declined = (Settings(model="m", haproxy=each) for each in (None, True, False))
    monkeypatch.setattr(sys, "platform", platform)
    monkeypatch.setattr(tempfile, "tempdir", folder)
    haproxy.check(default)
    haproxy.check(declined)
    assert not haproxy.is_wanted(default)
    assert caplog.text.count(reason) == warnings
    with pytest.raises(ResourceError, match=reason):
        haproxy.check(asked)
