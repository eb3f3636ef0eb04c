import pytest

from tests.fitting import parts


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder, with tickets.csv, questions.json and their suite."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    parts.write_suite(tmp_path)
    return tmp_path
