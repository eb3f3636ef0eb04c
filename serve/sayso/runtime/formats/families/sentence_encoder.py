"""A sentence-transformers model. Without a learned fit, it answers a choice by similarity to the options."""

import threading

from cachetools import LRUCache

from sayso.core.decision import MAX_LEARNED_OPTIONS, Question, Request, as_text
from sayso.errors import TooLongError, UnsupportedRequestError
from sayso.runtime.checkpoint.backbone import CONFIG
from sayso.runtime.checkpoint.source import Source
from sayso.runtime.formats.encoders import Pooled
from sayso.runtime.formats.plan import Plan
from sayso.runtime.formats.prompts.hypotheses import option_texts
from sayso.runtime.formats.prompts.placeholders import Gallery
from sayso.runtime.formats.prompts.tokenizer import check_total
from sayso.runtime.formats.release import Config
from sayso.runtime.formats.sentence_transformers import MODULES, read_modules
from sayso.runtime.formats.similarity import Options

CACHE_BYTES = 2**28
REQUEST_OPTIONS = 16_384
_LENGTHS = "sentence_bert_config.json"
_MODES = ("mean", "cls", "max", "lasttoken")
# Older releases of sentence-transformers write a flag for each mode, and not the mode's name.
_FLAGS = {"pooling_mode_mean_tokens": "mean", "pooling_mode_cls_token": "cls", "pooling_mode_max_tokens": "max"}


class SentenceEncoder(Pooled):
    format = "sentence-encoder"
    max_options = MAX_LEARNED_OPTIONS
    supported_types = ("choice",)
    scope = "without one a sentence encoder answers only a choice"
    yields_to_fits = True

    def read(self) -> None:
        source = self.source
        pooling_file, normalizes = _modules(source)
        pooling, lengths = Config(source, pooling_file), Config(source, _LENGTHS, source.optional_json(_LENGTHS))
        self.lower_case = bool(lengths.get("do_lower_case"))
        self.read_network(_mode(pooling), normalizes=normalizes, trained_limit=lengths.count("max_seq_length"))
        if self.opening:
            pooling.require({"include_prompt": (None, True)})
        self._cache: LRUCache[tuple[str, bool, str], Options] = LRUCache(
            CACHE_BYTES, lambda o: min(o.size, CACHE_BYTES)
        )
        # Large requests are planned in threads.
        self._lock = threading.Lock()

    def write(self, request: Request, gallery: Gallery | None) -> list[Plan]:
        if (count := sum(len(question.options) for question in request.questions)) > REQUEST_OPTIONS:
            raise UnsupportedRequestError(
                f"The questions have {count} options in all, and a sentence encoder compares a state with at most "
                f"{REQUEST_OPTIONS}. Ask fewer questions at once."
            )
        state, plans, total = self.alone([as_text(request.state)]), [], 0
        for question in request.questions:
            options = self._options(request, question) if question.kind == "choice" else None
            check_total(total := total + (options.tokens if options else 0))
            plans.append(Plan(state, options=options))
        return plans

    def _options(self, request: Request, question: Question) -> Options:
        """Tenants share no entry, or one could tell from an answer's time what another has asked.

        Nor do priorities, or a live request could wait for a backfill's turn to embed them.
        """
        with self._lock:
            if known := self._cache.get(key := (request.tenant, request.low_priority, question.sha256)):
                return known
        prompts, limit = self.alone(option_texts(question)), self.weights.context_limit
        for name, prompt in zip(question.options, prompts, strict=True):
            if len(prompt) > limit:
                raise TooLongError(
                    f"Option {name[:80]!r} of question {question.name!r} needs {len(prompt)} tokens, but this model's "
                    f"maximum context length is {limit}. Shorten its description."
                )
        with self._lock:
            return self._cache.setdefault(key, Options(prompts, self.weights.backbone.hidden_size))


def _modules(source: Source) -> tuple[str, bool]:
    """Returns the name of the pooling's config, and whether the pooled vector is scaled to a length of 1."""
    modules = read_modules(source)
    kinds, paths = [kind for kind, _ in modules], [path for _, path in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]) or paths[0]:
        raise source.refuse(
            MODULES,
            f"has {', '.join(kinds)}. Sayso runs a Transformer in the top folder, then Pooling, and perhaps Normalize",
        )
    return f"{paths[1]}/{CONFIG}", "Normalize" in kinds


def _mode(config: Config) -> str:
    flags = [key for key, value in config.values.items() if key.startswith("pooling_mode_") and value]
    named = config.get("pooling_mode") or [_FLAGS.get(flag, flag.removeprefix("pooling_mode_")) for flag in flags]
    modes = named if isinstance(named, list) else [named]
    if len(modes) != 1 or modes[0] not in _MODES:
        raise config.refuse(f"pools by {modes}, and Sayso runs one of {', '.join(_MODES)}")
    return str(modes[0])
