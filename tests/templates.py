"""Small releases in transformers' own decision format."""

import shutil

from tests import releases
from tests.families import write_json

_TEXT = '{%- macro text(x) %}{{ "" if x is none else x if x is string else x|tojson }}{% endmacro -%}\n'
_QUESTION = """
{{ q.type }}: {{ text(q.instructions) }}
{% for option in q.options %}
{{ q.labels[loop.index0] }}) {{ option }} {{ text(q.descriptions[loop.index0]) }}
{% endfor %}
"""
ONE_EACH = (
    _TEXT + "{{ bos_token }}user\n{{ text(state) }}\n{% set q = question %}" + _QUESTION + "<|im_end|>\n"
    "<|im_start|>assistant\nAns<|split|>wer:\n<|mark|> never read"
)
JOINT = (
    _TEXT + "<|im_start|>user\n{{ text(state) }}<|split|>\n{% for q in questions %}\n{{ q.name }}" + _QUESTION
    + "Answer:\n<|mark|>\n{% endfor %}"
)  # fmt: skip
CONFIG = {
    "labels": {"noul": ["no", "yes"], "score": list("012345")},
    "noul_options": ["false", "true"],
    "temperature": {"noul": 0.5, "choice": 0.8},
}


def release(folder, base, template, **config):
    shutil.copytree(base, folder, dirs_exist_ok=True)
    write_json(folder / "decision.json", **config)
    if template:
        (folder / "decision_template.jinja").write_text(template)
    if "adapter" in config:
        releases.write_adapter(releases.load_base(base), folder / config["adapter"], 8, with_head=False)
    return folder
