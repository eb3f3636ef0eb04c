"""A message names an argument as its reader would write it."""

import pytest

import sayso
from sayso.core.arguments import argument, as_flags
from sayso.errors import SettingsError
from tests.tickets import invoke


@pytest.mark.parametrize(
    ("given", "in_python", "in_command"),
    [
        (["fit_share"], "`fit_share`", "--fit-share"),
        (["questions"], "`questions`", "--question"),
        (["header_line", 1], "`header_line=1`", "--header-line 1"),
        (["force", True], "`force=True`", "--force"),
        (["quoting", False], "`quoting=False`", "--no-quoting"),
    ],
)
def test_each_interface_has_its_spelling(given, in_python, in_command):
    with as_flags():
        assert argument(*given) == in_command
    assert argument(*given) == in_python


def test_one_mistake_names_flags_in_a_command_and_arguments_in_python():
    with pytest.raises(SettingsError, match=r"--max-error .* --per type"):
        invoke("calibrate run --per type --max-error 0.1")
    with pytest.raises(SettingsError, match=r"`max_error` .* `per='type'`"):
        sayso.calibrate("run", per="type", max_error=0.1)
