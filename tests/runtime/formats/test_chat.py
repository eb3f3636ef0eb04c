"""Rendering a chat template."""

from datetime import date

import pytest
from transformers import AutoTokenizer

from sayso.runtime.formats.prompts.chat import render_chat


@pytest.fixture(scope="module")
def tokenizer(smol):
    return AutoTokenizer.from_pretrained(smol)


@pytest.mark.parametrize("format_", ["%d %b %Y", "%A, %B %-d, %Y", "%F %H:%M:%S", "%-m/%-d/%y at %-H", "100%%"])
def test_a_template_gets_one_date_in_any_format(tokenizer, format_):
    template = "{% if strftime_now is defined %}{% set today = strftime_now(format) %}{% endif %}{{ '[' + today }}]"
    text = render_chat(tokenizer, [{"role": "user", "content": "a"}], template, format=format_)
    assert text == f"[{date(2026, 1, 1).strftime(format_)}]"


@pytest.mark.parametrize("opening", ["", "\n", "\n\n", "  ", "\n  ", "a\n"])
def test_the_space_that_a_template_opens_with_is_as_transformers_writes_it(tokenizer, opening):
    messages, template = [{"role": "user", "content": "a"}], opening + "{% if true %}{{ messages[0].role }}{% endif %}"
    expected = tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False)
    assert render_chat(tokenizer, messages, template) == expected
