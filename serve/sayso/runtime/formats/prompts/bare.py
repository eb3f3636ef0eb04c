"""JEV's bare-v1 prompt, which Bonsai shares, and how System One's questions map onto it."""

import json
from collections.abc import Sequence
from typing import Any

from sayso.core.decision import Content, Kind, Question, Request, as_text
from sayso.runtime.calibration.scale import Scale
from sayso.runtime.checkpoint.source import Source
from sayso.runtime.formats.family import Family, described, text_of
from sayso.runtime.formats.plan import Plan
from sayso.runtime.formats.prompts.placeholders import Gallery
from sayso.runtime.formats.prompts.tokenizer import Cut, Part, PromptTokenizer, load_tokenizer, prepend_images
from sayso.runtime.formats.release import Config, is_number
from sayso.runtime.prompts import Prompt

# The head has 24 slots, one for each of these words. Each kind of question uses a range of them.
WORDS = ("false", "true", *"012345", *"ABCDEFGHIJKLMNOP")
RANGES = {"noul": [0, 2], "score": [2, 8], "choice": [8, 24]}
TRAINED_OPTIONS = 16

_OPENING = "[kind] {}\n[state] "
_CUT = Cut(_OPENING.format("noul"), "\n[question", "] ")
_FIRST_CHOICE = RANGES["choice"][0]
_DEFAULT_INSTRUCTIONS = {
    "noul": "Is the answer yes?",
    "choice": "Choose the best matching option.",
    "score": "Choose the best matching level.",
}


class Bare(Family):
    # Each slot has a word, a label and a bias. A choice may use labels past the head's 24, which have no bias.
    words: Sequence[str] = WORDS
    labels: tuple[int, ...]
    temperature: dict[str, float]
    max_options = TRAINED_OPTIONS

    def read_bias(self, config: Config, field: str, default: list[float] | None = None) -> None:
        self.bias = config.get(field, default)
        if not isinstance(self.bias, list) or len(self.bias) != len(WORDS) or not all(map(is_number, self.bias)):
            raise config.refuse(f"{field} should be {len(WORDS)} finite numbers")

    def read_slots(self, base: Source, config: Config, declared: Any) -> None:
        """Opens the tokenizer, and finds the token of each of the head's slots. Any `declared` ones must match."""
        if "gemma" in str(base.read_json("config.json").get("model_type")):
            raise base.refuse("config.json", "model_type is a Gemma, as GEV's is, whose prompt differs from Qwen's")
        self.tokenizer = PromptTokenizer(load_tokenizer(base), _CUT)
        if declared is None:
            declared = [-1 if label is None else label for label in self.tokenizer.labels(WORDS)]
        if not isinstance(declared, list) or len({label for label in declared if type(label) is int}) != len(WORDS):
            raise config.refuse(f"verbalizer_ids should be {len(WORDS)} distinct tokens")
        config.check_labels("verbalizer_ids", WORDS, declared, self.tokenizer)
        self.labels = tuple(declared)

    def write(self, request: Request, gallery: Gallery | None) -> list[Plan]:
        plans = {}
        # The kind stands before the state, so only questions of one kind share a prefix.
        for kind in dict.fromkeys(map(_kind, request.questions)):
            questions = {index: q for index, q in enumerate(request.questions) if _kind(q) == kind}
            parts = self._encode(_OPENING.format(kind), request, list(map(self._text, questions.values())), gallery)
            for (index, question), part in zip(questions.items(), parts, strict=True):
                first, count = RANGES[kind][0], len(question.options)
                bias = (*self.bias[first : first + count], *[0.0] * (count - TRAINED_OPTIONS))
                prompt = Prompt(*part, self.labels[first : first + count])
                plans[index] = Plan([prompt], Scale(self.temperature[kind], bias))
        return [plans[index] for index in range(len(plans))]

    def _text(self, question: Question) -> str:
        asked = as_text(question.instructions or _DEFAULT_INSTRUCTIONS[question.kind])
        if _kind(question) == "choice":
            options = [_option(question.kind, name, description) for name, description in question.options.items()]
            lines = [f"{code}) {option}" for code, option in zip(self.words[_FIRST_CHOICE:], options, strict=False)]
        else:
            # These kinds have fixed options, so what each one means joins the question.
            lines = list(question.options)
            for name in reversed(lines) if question.kind == "noul" else lines:
                if question.options[name] not in (None, "", name):
                    asked += f"\n{name} means: {as_text(question.options[name] or '')}"
        return "\n".join([asked, "[options]", *lines, "[decision]:"])

    def _encode(self, opening: str, request: Request, texts: list[str], gallery: Gallery | None) -> list[Part]:
        state, is_json = as_text(request.state), not isinstance(request.state, str)
        if not gallery:
            return self.tokenizer.encode(state, texts, is_json=is_json, opening=opening)
        markers, marker = gallery.at_each_mention(request), gallery.inline_marker
        *before, rest = gallery.pattern.split(opening + "".join(gallery.unmentioned) + state)
        bare: list[int] = []
        tokens: list[int] = []
        # No token spans a control token, so the text between images is tokenized by itself.
        for piece, picture in zip(self.tokenizer.encode_user_text(before), gallery.pictures(markers), strict=True):
            bare += piece + self.tokenizer.encode_trusted(marker)
            tokens += piece + gallery.processor.expand(marker, [picture])
        parts = self.tokenizer.encode(rest, texts, is_json=is_json, opening="")
        return prepend_images(gallery.prompt_start(markers, marker * len(markers), bare, tokens), parts)


def _kind(question: Question) -> Kind:
    """The format's score has six levels. Any other number of them is asked as a choice."""
    return "choice" if question.kind == "score" and len(question.options) != 6 else question.kind


def _option(kind: Kind, name: str, description: Content | None) -> str:
    line = text_of(description) if kind == "score" else described(name, description)
    # An option is one line, or its second one could pass for another option.
    return json.dumps(line, ensure_ascii=False) if "\n" in line or "\r" in line else line
