"""The folders that a local Ray leaves."""

import subprocess
import sys
import tempfile
from pathlib import Path

from sayso_cluster.launch import folders
from tests.commands import environment
from tests.helm.chart import eventually

HOLDER = """
import sys
from sayso_cluster.launch.folders import private_folder

with private_folder() as folder:
    print(folder, flush=True)
    sys.stdin.read()
"""


def test_the_tokens_folder_goes_when_its_server_is_killed_and_not_before(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HOLDER], env=environment(TMPDIR=tmp_path), **pipes) as server:
        folder = Path(server.stdout.readline().strip())
        with folders.private_folder() as second:
            assert set(tmp_path.iterdir()) == {folder, second}
        assert list(tmp_path.iterdir()) == [folder]
        server.kill()
    eventually(lambda: not folder.exists(), str)


def test_a_folder_that_a_power_cut_left_goes_at_the_next_start_and_no_other_does(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for name in ("sayso-left", "sayso-checkout"):
        (tmp_path / name).mkdir()
    with folders._in_use(tmp_path / "sayso-left"):
        pass
    with folders.private_folder():
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["sayso-checkout"]


def test_the_latest_logs_are_kept_with_those_of_running_servers_and_of_other_programs(tmp_path):
    other, running, *ended = sessions = [tmp_path / f"session_2026-01-{day}_00-00-00_1_1" for day in range(10, 20)]
    for session in sessions:
        session.mkdir()
    with folders.session_folder(running):
        for session in ended:
            with folders.session_folder(session):
                pass
    assert sorted(tmp_path.iterdir()) == [other, running, *ended[-4:]]
