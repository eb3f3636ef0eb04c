import pytest

from tests.evaluation import parts


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder, with rows.csv and team.json."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    parts.write_sample(tmp_path)
    return tmp_path


@pytest.fixture
def suite(folder):
    parts.invoke("suite build rows.csv --question team.json -o suite")
    return folder / "suite"


@pytest.fixture
def server():
    with parts.answering() as server:
        yield server
