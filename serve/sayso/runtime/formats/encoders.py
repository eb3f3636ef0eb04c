"""What the families of transformers' own encoders share: one that pools its tokens, and one with a head for classes."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from sayso.core.decision import KINDS, Content, Request, as_text
from sayso.runtime.checkpoint import Weights
from sayso.runtime.checkpoint.backbone import CONFIG, Backbone, read_encoder
from sayso.runtime.checkpoint.networks import Encoder
from sayso.runtime.engines.transformers.model import load
from sayso.runtime.engines.transformers.padded import at_positions, last_feed_forward, mean_of_tokens, only_first
from sayso.runtime.formats.family import Family
from sayso.runtime.formats.plan import Plan
from sayso.runtime.formats.prompts.placeholders import Gallery
from sayso.runtime.formats.prompts.tokenizer import PromptTokenizer, load_tokenizer
from sayso.runtime.formats.sentence_transformers import default_prompt
from sayso.runtime.prompts import Marks, Prefix, Prompt

_NO_PREFIX = Prefix([])


class Framing(Family):
    """It puts the tokenizer's own tokens, such as [CLS] and [SEP], around one text or a pair of texts."""

    calibrated = False
    lower_case = False

    def read_frame(self, original: Any, *, is_pair: bool = False) -> Prompt:
        """Returns the prompt of the shortest texts. Its mark is where the tokens of the second type begin."""
        specimen = original("a", "a" if is_pair else None)
        tokens, types = specimen["input_ids"], specimen.get("token_type_ids") or []
        first, second = ([at for at, each in enumerate(specimen.sequence_ids()) if each == part] for part in (0, 1))
        if types != sorted(types) or any(types[: first[-1] + 1]) or max(types, default=0) > 1:
            raise self.source.refuse("tokenizer.json", "should give a text the token type 0, and a second one 0 or 1")
        self._before, self._after = tokens[: first[0]], tokens[(second or first)[-1] + 1 :]
        self._between = tokens[first[-1] + 1 : second[0]] if second else []
        self._typed_tokens, self.opening = sum(types) - len(second), default_prompt(self.source)
        return Prompt(_NO_PREFIX, tokens, marks=(-sum(types),))

    def alone(self, texts: Sequence[str], marks: Marks = ()) -> list[Prompt]:
        opened = [(self.opening + text).lower() if self.lower_case else self.opening + text for text in texts]
        encoded = self.tokenizer.encode_user_text(opened)
        return [Prompt(_NO_PREFIX, self._before + ids + self._after, marks=marks) for ids in encoded]

    def first_of_pair(self, state: Content) -> Prefix:
        return Prefix(self._before + self.tokenizer.encode_user_text([self.opening + as_text(state)])[0])

    def pairs(self, first: Prefix, texts: list[str]) -> list[Prompt]:
        return [
            Prompt(first, self._between + ids + self._after, marks=(-len(ids) - self._typed_tokens,))
            for ids in self.tokenizer.encode_user_text(texts)
        ]


class Pooled(Framing):
    """An encoder that turns a state into one vector."""

    untrained_types = KINDS
    reads_state_alone = True

    def read_network(self, mode: str, *, normalizes: bool = False, trained_limit: int | None = None) -> None:
        backbone, original = read_encoder(self.source), load_tokenizer(self.source)
        self.tokenizer = PromptTokenizer(original)
        example = Prompt(_NO_PREFIX, self.read_frame(original).tokens)
        network = Encoder(partial(_Pooling, mode, normalizes), [mode, normalizes], example)
        limit = self.context_limit(backbone, trained_limit or original.model_max_length)
        self.weights = Weights(backbone, None, (), limit, causal=False, encoder=network)

    def write(self, request: Request, gallery: Gallery | None) -> list[Plan]:
        """Writes the state alone, whatever the question."""
        return [Plan(self.alone([as_text(request.state)]))] * len(request.questions)


class Classifying(Framing):
    """Any of transformers' sequence classifiers."""

    def read_network(self, classes: Sequence[int], *, is_pair: bool) -> None:
        """A prompt's scores will be the logits of `classes`."""
        source = self.source
        backbone, original = read_encoder(source, classifier=True), load_tokenizer(source)
        padding = source.read_json(CONFIG).get("pad_token_id", original.pad_token_id)
        if original.padding_side != "right" or padding is None:
            raise source.refuse("tokenizer_config.json", "the model should have a padding token, and pad on the right")
        self.tokenizer = PromptTokenizer(original, tags_are_text=True)
        example = self.read_frame(original, is_pair=is_pair)
        network = Encoder(partial(_Classifier, list(classes), any(example.marks)), list(classes), example)
        limit = self.context_limit(backbone, original.model_max_length)
        self.weights = Weights(backbone, None, (), limit, causal=False, encoder=network)


class _Pooling(torch.nn.Module):
    """Turns the tokens' hidden states into one vector."""

    def __init__(self, mode: str, normalizes: bool, backbone: Backbone, dtype: str, device: str) -> None:
        super().__init__()
        self.model, self.mode, self.normalizes = load(transformers.AutoModel, backbone, dtype, device), mode, normalizes
        self.only_first = partial(only_first, 1, last_feed_forward(self.model) if mode == "cls" else None)

    def forward(self, tokens: Tensor, mask: Tensor, marks: Tensor, positions_read: Tensor) -> tuple[Tensor, Tensor]:
        with self.only_first():
            hidden = self.model(input_ids=tokens, attention_mask=mask).last_hidden_state.float()
        match self.mode:
            case "mean":
                pooled = mean_of_tokens(hidden, mask)
            case "max":
                pooled = hidden.masked_fill(mask[..., None] == 0, -torch.inf).amax(1)
            case "cls":
                pooled = hidden[:, 0]
            case _:
                pooled = at_positions(hidden, mask.sum(1, keepdim=True) - 1)[:, 0]
        # It has no scores, so the marks stand in for them.
        return torch.nn.functional.normalize(pooled) if self.normalizes else pooled, marks.float()


class _Classifier(torch.nn.Module):
    def __init__(self, classes: list[int], has_token_types: bool, backbone: Backbone, dtype: str, device: str) -> None:
        super().__init__()
        model = load(transformers.AutoModelForSequenceClassification, backbone, dtype, device)
        model.config.use_cache, model.config.pad_token_id = False, backbone.padding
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
