"""transformers' own format: a language model, `decision.json`, and usually a Jinja template for the prompt."""

import itertools
import os
import secrets
import string
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import jinja2
import torch

from sayso.core.decision import KINDS, MAX_OPTIONS, Content, Kind, Question, Request, as_text
from sayso.errors import SaysoError, TooLongError, UnsupportedRequestError, one_line
from sayso.runtime.calibration.scale import Scale
from sayso.runtime.checkpoint import Weights, adapter
from sayso.runtime.checkpoint.backbone import CONFIG as MODEL_CONFIG
from sayso.runtime.checkpoint.backbone import HEAD, Backbone, read_backbone
from sayso.runtime.checkpoint.networks import Score, Scorer
from sayso.runtime.checkpoint.source import Source
from sayso.runtime.formats.family import Family, described, text_of
from sayso.runtime.formats.plan import SPECIMEN, Plan
from sayso.runtime.formats.prompts.chat import render_chat
from sayso.runtime.formats.prompts.placeholders import Gallery
from sayso.runtime.formats.prompts.tokenizer import PromptTokenizer, load_tokenizer
from sayso.runtime.formats.release import Config
from sayso.runtime.prompts import Marks, Prefix, Prompt

CONFIG, TEMPLATE = "decision.json", "decision_template.jinja"
# A template writes these where an answer is read, and where no token may span. Neither reaches the model.
_MARK, _SPLIT = "<|mark|>", "<|split|>"
# The tokenizer numbers its sentinels downwards from this.
_MARK_ID = -1
_LETTERS = list(string.ascii_uppercase)
_DEFAULT_LABELS = {"noul": ["Yes", "No"], "choice": _LETTERS, "score": _LETTERS}
# The template writes the state again for each question. This is 1,024 questions about 32,000 tokens.
_MAX_RENDERED_CHARACTERS = 2**27
# So many characters before a question are tokenized with it, and so many tokens before it may then change.
_OVERLAP_CHARACTERS, _LOOSE_TOKENS = 256, 4
# The classes whose logits are the head's rows times the last hidden state, with no bias, scale or cap.
_PLAIN_HEADS = ("Llama", "Mistral", "Qwen", "SmolLM")


class Template(Family):
    format = "transformers"
    temperature: dict[str, float]

    def read(self) -> None:
        source, config = self.source, Config(self.source, CONFIG, self.source.optional_json(CONFIG))
        config.require({"noul_options": (None, ["true", "false"], ["false", "true"])})
        if not isinstance(named := config.get("labels") or {}, dict) or not named.keys() <= set(KINDS):
            raise config.refuse("labels should map noul, choice and score to lists of labels")
        self.temperature = config.temperatures("temperature", is_optional=True)
        self.calibrated = bool(config.get("temperature"))
        if config.get("adapter") or not source.has(adapter.CONFIG):
            Config(source, MODEL_CONFIG).require({"is_causal": (None, True), "text_config.is_causal": (None, True)})
        lora: adapter.Adapter | None
        if config.get("adapter"):
            backbone, tokenizer_source = read_backbone(source), source
            lora = adapter.read_adapter(source, config.folder("adapter"), backbone)
        else:
            backbone, lora, tokenizer_source = self.open_language_model()

        original = load_tokenizer(tokenizer_source)
        self._template = template = _Template(source, config, original)
        self.tokenizer = PromptTokenizer(original, template=template.text, sentinels=(_MARK, _SPLIT))
        template.protect(self.tokenizer)
        self._labels = {kind: _labels(config, kind, words, self.tokenizer) for kind, words in template.words.items()}
        try:
            self._check(original)
        except SaysoError as error:
            raise source.refuse(template.file, str(error)) from None
        self.max_options = len(self._labels["choice"])
        self.answers_jointly = template.is_joint or template.shows_names()
        scorer = Scorer(partial(_load_labels_at_marks, backbone)) if template.is_joint else None
        if scorer and (not backbone.architecture.startswith(_PLAIN_HEADS) or (lora and HEAD in lora.layers)):
            raise backbone.source.refuse(
                MODEL_CONFIG,
                f"a template with all the questions in one prompt runs only on {', '.join(_PLAIN_HEADS)} models, and "
                f"with no adapter on {HEAD}",
            )
        labels = () if scorer else tuple(dict.fromkeys(itertools.chain(*self._labels.values())))
        self.weights = Weights(backbone, lora, labels, self.context_limit(backbone), scorer=scorer)

    def _check(self, original: Any) -> None:
        """Compares each specimen prompt with the plain template's tokens, and makes sure that the state is in it."""
        original.add_tokens([_SPLIT], special_tokens=True)
        split = original.convert_tokens_to_ids(_SPLIT)
        for question in SPECIMEN.questions:
            [plan], [other] = (self.write(Request(state, (question,)), None) for state in (SPECIMEN.state, "Another."))
            text = self._template.render(SPECIMEN.state, [question], protected=False).partition(_MARK)[0]
            if plan.prompts[0].tokens != [t for t in original.encode(text, add_special_tokens=False) if t != split]:
                raise UnsupportedRequestError("it cannot be tokenized with the user's text kept apart from it")
            if plan.prompts[0].tokens == other.prompts[0].tokens:
                raise UnsupportedRequestError("it does not write the state before the mark")
        list(self.write(SPECIMEN, None))

    def write(self, request: Request, gallery: Gallery | None) -> Iterator[Plan]:
        groups = [request.questions] if self._template.is_joint else [(question,) for question in request.questions]
        if (characters := len(groups) * len(as_text(request.state))) > _MAX_RENDERED_CHARACTERS:
            raise TooLongError(
                f"This model's template writes the state for each question, which makes {characters} characters. The "
                f"limit is {_MAX_RENDERED_CHARACTERS}, far over its maximum context length. Ask fewer questions."
            )
        openings: dict[str, _Opening] = {}
        for group in groups:
            text, kind = self._template.render(request.state, group), group[0].kind
            if kind not in openings:
                opening = self._template.opening(request.state, kind)
                alike = (known for known in openings.values() if known.text == opening)
                openings[kind] = next(alike, None) or _Opening(self.tokenizer, opening)
            prefix, rest = openings[kind].split(text)
            suffix, marks = _up_to_last_mark(rest, len(group))
            labels = list(map(self._labels_of, group))
            if not self._template.is_joint:
                yield Plan([Prompt(prefix, suffix, labels[0])], Scale(self.temperature[kind]))
                continue
            prompt = Prompt(prefix, suffix, marks=tuple(zip(marks, labels, strict=True)))
            spans = itertools.pairwise(itertools.accumulate(map(len, labels), initial=0))
            for question, span in zip(group, spans, strict=True):
                yield Plan([prompt], Scale(self.temperature[question.kind]), columns=tuple(range(*span)))

    def _labels_of(self, question: Question) -> tuple[int, ...]:
        order = self._template.noul_options if question.kind == "noul" else question.options
        by_option = dict(zip(order, self._labels[question.kind], strict=False))
        return tuple(by_option[option] for option in question.options)


def _labels(config: Config, kind: str, words: list[str], tokenizer: PromptTokenizer) -> tuple[int, ...]:
    encoded = list(map(tokenizer.encode_trusted, words))
    if len({ids[0] for ids in encoded if len(ids) == 1}) != len(words):
        raise config.refuse(f"labels.{kind} should be distinct single tokens of the tokenizer")
    return tuple(ids[0] for ids in encoded)


class _Template:
    """Renders prompts through transformers, which runs every template in Jinja's immutable sandbox."""

    def __init__(self, source: Source, config: Config, original: Any) -> None:
        self._original, self.noul_options = original, config.get("noul_options") or ["true", "false"]
        self.words = {kind: config.get(f"labels.{kind}") or words for kind, words in _DEFAULT_LABELS.items()}
        for kind, words in self.words.items():
            if not isinstance(words, list) or len(words) < 2 or not all(isinstance(word, str) for word in words):
                raise config.refuse(f"labels.{kind} should be two or more strings")
            self.words[kind] = words[:MAX_OPTIONS]
        has_file = (source.folder / TEMPLATE).is_file()
        self.file = TEMPLATE if has_file else CONFIG
        try:
            own = (source.folder / TEMPLATE).read_text("utf-8") if has_file else config.get("chat_template")
            # Without a template of its own, a standard message stands in the model's chat template.
            self._is_own, self.text = bool(own), own or original.get_chat_template()
            self.is_joint = any(token[1:] == ("name", "questions") for token in jinja2.Environment().lex(own or ""))
        except (OSError, ValueError, TypeError, jinja2.TemplateError) as error:
            raise source.refuse(self.file, f"there is no template that can be read ({one_line(error)})") from None
        self._plain = self._protected = {**original.special_tokens_map, "chat_template": self.text}

    def protect(self, tokenizer: PromptTokenizer) -> None:
        """Gives the template's own control tokens secret names. Whatever a user writes then stays text."""
        self._protected = {k: tokenizer.protect(v) if isinstance(v, str) else v for k, v in self._plain.items()}
        self._mark = tokenizer.protect(_MARK)

    def render(self, state: Content, questions: Sequence[Question], *, protected: bool = True) -> str:
        asked = [self._fields(question) for question in questions]
        variables: dict[str, Any] = {"state": state, "question": asked[0], "questions": asked} if self._is_own else {}
        message = {"role": "user", "content": "" if self._is_own else _standard_message(state, asked[0])}
        variables |= self._protected if protected else self._plain
        try:
            return render_chat(self._original, [message], **variables)
        except Exception as error:
            raise UnsupportedRequestError(f"The model's template fails on this request: {one_line(error)}") from None

    def _fields(self, question: Question) -> dict[str, Any]:
        options = self.noul_options if question.kind == "noul" else list(question.options)
        if len(options) > len(words := self.words[question.kind]):
            raise UnsupportedRequestError(
                f"Question {question.name!r} has {len(options)} levels, and this model takes at most {len(words)}."
            )
        return {
            "name": question.name,
            "type": question.kind,
            "instructions": question.instructions,
            "options": options,
            "labels": words[: len(options)],
            "descriptions": [question.options[option] for option in options],
        }

    def opening(self, state: Content, kind: Kind) -> str:
        """Returns the text that this type's prompts begin with, up to the state's end if the question follows that."""
        return self._before_question(state, kind).removesuffix(self._after_state[kind])

    def _before_question(self, state: Content, kind: Kind) -> str:
        options = ("false", "true") if kind == "noul" else ("0", "1")
        unlike = (Question(word, kind, word, dict.fromkeys(options, word)) for word in "ab")
        common = os.path.commonprefix([self.render(state, [question]) for question in unlike])  # noqa: RUF071
        return common.partition(self._mark)[0]

    @cached_property
    def _after_state(self) -> dict[Kind, str]:
        slot = secrets.token_hex(16)
        return {kind: self._before_question(slot, kind).partition(slot)[2] for kind in KINDS}

    def shows_names(self) -> bool:
        name = secrets.token_hex(16)
        renamed = (Question(name, q.kind, q.instructions, q.options) for q in SPECIMEN.questions)
        return any(name in self.render(SPECIMEN.state, [question]).lower() for question in renamed)


def _standard_message(state: Content, question: dict[str, Any]) -> str:
    """Returns the message that transformers' decision pipeline writes for a model without a template."""
    kind, labels = question["type"], question["labels"]
    lines = [text_of(question["instructions"])]
    for name, label, description in zip(question["options"], labels, question["descriptions"], strict=True):
        text = text_of(description)
        if kind == "choice":
            lines.append(f"{label}. {described(name, text)}")
        elif kind == "score":
            lines.append(f"{label}. {text}")
        elif text or labels != _DEFAULT_LABELS["noul"]:
            lines.append(f"{label}: {text or name}")
    closing = f"Answer {' or '.join(labels)} only."
    if kind != "noul":
        sign, thing = (
            "letter" if labels == _LETTERS[: len(labels)] else "label",
            "level" if kind == "score" else "option",
        )
        closing = f"Answer with the {sign} of the {thing} that fits best ({labels[0]} to {labels[-1]}) only."
    return f"{as_text(state)}\n\n" + "\n".join(filter(None, lines)) + f"\n{closing}"


def _up_to_last_mark(tokens: list[int], questions: int) -> tuple[list[int], list[int]]:
    """Returns the tokens that a causal model needs, and the position of the one before each mark."""
    kept: list[int] = []
    ends = []
    for token in tokens:
        if token == _MARK_ID:
            ends.append(len(kept))
        elif token >= 0:
            kept.append(token)
    if len(ends := ends or [len(kept)]) != questions or not ends[0]:
        raise UnsupportedRequestError(
            f"The model's template writes {len(ends)} marks for {questions} questions. Sayso reads the labels at "
            "one mark after each question, and more marks are for a head that this format does not describe."
        )
    return kept[: ends[-1]], [end - 1 - ends[-1] for end in ends]


def _load_labels_at_marks(backbone: Backbone, device: str) -> Score:
    """Reads the labels' logits at every mark of one prompt. An engine alone reads them only at a prompt's end."""
    head = backbone.head()

    def score(hidden: torch.Tensor, marks: Marks) -> torch.Tensor:
        return torch.cat([head[list(labels)].to(device).float() @ hidden[at].float() for at, labels in marks])

    return score


class _Opening:
    """The text that several prompts begin with. It is tokenized once."""

    def __init__(self, tokenizer: PromptTokenizer, text: str) -> None:
        self._tokenizer, self.text, self._overlap = tokenizer, text, text[-_OVERLAP_CHARACTERS:]
        tokens, overlap = tokenizer.encode_protected([text, self._overlap])
        self._shared, self._settled = tokens[:-_LOOSE_TOKENS], overlap[:-_LOOSE_TOKENS]
        # The overlap may begin within a token. It must have fallen into step with the whole text well before its end.
        self._is_in_step = tokens[-2 * _LOOSE_TOKENS :] == overlap[-2 * _LOOSE_TOKENS :]
        self._prefix = Prefix([token for token in self._shared if token >= 0])

    def split(self, text: str) -> tuple[Prefix, list[int]]:
        """Returns the ids that a prompt's text has when it is tokenized whole, as a shared prefix and the rest."""
        if self._is_in_step and text.startswith(self.text):
            [tokens] = self._tokenizer.encode_protected([self._overlap + text[len(self.text) :]])
            if tokens[: len(self._settled)] == self._settled:
                return self._prefix, tokens[len(self._settled) :]
        [tokens] = self._tokenizer.encode_protected([text])
        is_shared = tokens[: len(self._shared)] == self._shared
        return (self._prefix, tokens[len(self._shared) :]) if is_shared else (Prefix([]), tokens)
