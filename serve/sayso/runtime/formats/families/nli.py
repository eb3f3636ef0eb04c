"""A classifier for natural language inference. The state is the premise, and each option makes a hypothesis."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from sayso.core.decision import KINDS, Question, Request, as_text
from sayso.runtime.checkpoint import Weights
from sayso.runtime.checkpoint.backbone import CONFIG, Backbone, read_encoder
from sayso.runtime.engines.transformers.model import load
from sayso.runtime.engines.transformers.padded import last_feed_forward, mean_of_tokens, only_first
from sayso.runtime.formats.family import Family
from sayso.runtime.formats.plan import Plan
from sayso.runtime.formats.prompts import hypotheses
from sayso.runtime.formats.prompts.placeholders import Gallery
from sayso.runtime.formats.prompts.tokenizer import PromptTokenizer, load_tokenizer
from sayso.runtime.formats.release import Config
from sayso.runtime.formats.sentence_transformers import default_prompt
from sayso.runtime.prompts import Marks, Prefix, Prompt

# The order of the two scores that the classifier gives for a prompt.
_AGAINST, _ENTAILED = 0, 1


class Nli(Family):
    format = "nli"
    calibrated = False
    untrained_types = KINDS
    writes_prose = True

    def read(self) -> None:
        source, config = self.source, Config(self.source, CONFIG)
        classes, backbone = _classes(config), read_encoder(source, classifier=True)
        original = load_tokenizer(source)
        if original.padding_side != "right" or config.get("pad_token_id", original.pad_token_id) is None:
            raise source.refuse("tokenizer_config.json", "the model should have a padding token, and pad on the right")
        pair = original("a", "a", return_special_tokens_mask=True)
        premise, hypothesis = ([at for at, each in enumerate(pair.sequence_ids()) if each == part] for part in (0, 1))
        tokens, types = pair["input_ids"], pair.get("token_type_ids") or []
        if types != sorted(types) or any(types[: premise[-1] + 1]) or max(types, default=0) > 1:
            raise source.refuse("tokenizer.json", "should give the premise the token type 0, and the hypothesis 0 or 1")
        # The tokenizer's own tokens around a pair of texts, and how many of them have the second type.
        self._before, self._after = tokens[: premise[0]], tokens[hypothesis[-1] + 1 :]
        self._between, self._typed_tokens = tokens[premise[-1] + 1 : hypothesis[0]], sum(types) - len(hypothesis)
        self.tokenizer, self._opening = PromptTokenizer(original, tags_are_text=True), default_prompt(source)
        limit = self.context_limit(backbone, original.model_max_length)
        network = _Classifier(*classes, any(types), Prompt(Prefix([]), tokens, marks=(-sum(types),)))
        self.weights = Weights(backbone, None, (), limit, causal=False, encoder=network)

    def write(self, request: Request, gallery: Gallery | None) -> Iterator[Plan]:
        """Writes a prompt for each hypothesis. Its one mark is where the tokens of the second type begin."""
        [state] = self.tokenizer.encode_user_text([self._opening + as_text(request.state)])
        premise = Prefix(self._before + state)
        for texts, columns in map(_hypotheses, request.questions):
            prompts = [
                Prompt(premise, self._between + ids + self._after, marks=(-len(ids) - self._typed_tokens,))
                for ids in self.tokenizer.encode_user_text(texts)
            ]
            yield Plan(prompts, columns=columns)


def _classes(config: Config) -> tuple[int, int]:
    """Returns the class that speaks against a hypothesis, and the class for entailment."""
    named = config.get("label2id") or {name: at for at, name in (config.get("id2label") or {}).items()}
    ids = {str(name).lower(): int(at) for name, at in named.items()}
    entailed = [at for name, at in ids.items() if name.startswith("entail")]
    against = [at for name, at in ids.items() if name.startswith("contra") or (len(ids) == 2 and at not in entailed)]
    if len(entailed) != 1 or len(against) != 1:
        raise config.refuse(
            f"label2id has {', '.join(list(ids)[:5]) or 'no names'}. Of classifiers, Sayso serves only those for "
            "natural language inference, which have the class entailment, and contradiction or one other"
        )
    return against[0], entailed[0]


def _competing(texts: list[str]) -> tuple[list[str], tuple[int, ...]]:
    """Returns the hypotheses, and the columns of the scores that compete."""
    return texts, tuple(2 * at + _ENTAILED for at in range(len(texts)))


def _hypotheses(question: Question) -> tuple[list[str], tuple[int, ...]]:
    if question.kind != "noul":
        return _competing(hypotheses.of_options(question))
    # The state entails a claim or contradicts it. A description of no is a rival claim.
    claim, rival = hypotheses.of_noul(question)
    if claim and rival:
        return _competing([rival, claim])
    return ([claim], (_AGAINST, _ENTAILED)) if claim else ([rival], (_ENTAILED, _AGAINST))


@dataclass(frozen=True, slots=True)
class _Classifier:
    against: int
    entailed: int
    has_token_types: bool
    example: Prompt

    @property
    def reading(self) -> list[Any]:
        return [self.against, self.entailed]

    def count_scores(self, marks: Marks) -> int:
        return 2

    def load(self, backbone: Backbone, dtype: str, device: str) -> torch.nn.Module:
        model = load(AutoModelForSequenceClassification, backbone, dtype, device)
        model.config.use_cache, model.config.pad_token_id = False, backbone.padding
        return _Network(model, [self.against, self.entailed], self.has_token_types)


class _Network(torch.nn.Module):
    """Any of transformers' sequence classifiers. Its scores are the logits of `classes`."""

    def __init__(self, model: Any, classes: list[int], has_token_types: bool) -> None:
        super().__init__()
        self.model, self.classes, self.has_token_types = model, classes, has_token_types
        reads_first = getattr(model.config, "classifier_pooling", "cls") == "cls"
        self.only_first = partial(only_first, part=last_feed_forward(model) if reads_first else None)

    def forward(self, tokens: Tensor, mask: Tensor, marks: Tensor, positions_read: Tensor) -> tuple[Tensor, Tensor]:
        inputs = {"input_ids": tokens, "attention_mask": mask}
        if self.has_token_types:
            second = mask.sum(1, keepdim=True) + marks[:, :1]
            inputs["token_type_ids"] = mask * (torch.arange(tokens.shape[1], device=tokens.device) >= second)
        # Only the base model returns the hidden states, which a row without marks needs.
        hidden: list[Tensor] = []
        keeping = self.model.base_model.register_forward_hook(lambda _, __, output: hidden.append(output[0]))
        with keeping, self.only_first(positions_read):
            logits = self.model(**inputs).logits
        return mean_of_tokens(hidden[0], mask), logits[:, self.classes]
