"""A sentence-transformers model. It has no words to answer with, so only a learned fit can answer from it."""

from dataclasses import dataclass
from typing import Any, cast, get_args

from sayso.calibration.scale import Scale
from sayso.checkpoint import Pooling, PoolingMode, Weights
from sayso.checkpoint.backbone import CONFIG, read_encoder
from sayso.checkpoint.source import Source
from sayso.core import documents
from sayso.core.decision import KINDS, Request, as_text
from sayso.core.prompts import Prefix, Prompt
from sayso.errors import DataError, SettingsError
from sayso.formats import release
from sayso.formats.planner import Checkpoint, Plan
from sayso.formats.prompts.placeholders import Gallery
from sayso.formats.prompts.tokenizer import Cut, PromptTokenizer, load_tokenizer
from sayso.settings import ModelSettings

MODULES = "modules.json"
_LENGTHS = "sentence_bert_config.json"
_PROMPTS = "config_sentence_transformers.json"
# Older releases of sentence-transformers write a flag for each mode, and not the mode's name.
_FLAGS = {"pooling_mode_mean_tokens": "mean", "pooling_mode_cls_token": "cls", "pooling_mode_max_tokens": "max"}


@dataclass(frozen=True, slots=True, kw_only=True)
class _Writer:
    """Writes the state alone, whatever the question."""

    tokenizer: PromptTokenizer
    # The tokenizer's own tokens around a text, such as [CLS] and [SEP].
    before: list[int]
    after: list[int]
    # The repository's default prompt, such as "query: ".
    opening: str
    lower_case: bool

    def write(self, request: Request, gallery: Gallery | None) -> list[Plan]:
        text = self.opening + as_text(request.state)
        [tokens] = self.tokenizer.encode_user_text([text.lower() if self.lower_case else text])
        return [Plan([Prompt(Prefix([]), self.before + tokens + self.after, ())], Scale(1.0))] * len(request.questions)


def read(source: Source, settings: ModelSettings) -> Checkpoint:
    release.refuse_base(source, settings)
    if settings.engine not in ("auto", "transformers"):
        raise SettingsError(f"{source.name} is a sentence encoder, which only the transformers engine runs.")
    pooling_file, normalizes = _modules(source)
    pooling, lengths = release.Config(source, pooling_file), _optional(source, _LENGTHS)
    prompts = _optional(source, _PROMPTS)
    if opening := (prompts.get("prompts") or {}).get(prompts.get("default_prompt_name"), ""):
        pooling.require({"include_prompt": (None, True)})

    backbone, original = read_encoder(source), load_tokenizer(source)
    trained_limit = release.Config(source, _LENGTHS).count("max_seq_length") if lengths else None
    limit = release.context_limit(backbone, settings, trained_limit or original.model_max_length)
    specimen = original("a", return_special_tokens_mask=True)
    tokens, is_special = specimen["input_ids"], specimen["special_tokens_mask"]
    return Checkpoint(
        format="sentence-encoder",
        source=source,
        release_date=source.date(CONFIG),
        weights=Weights(backbone, None, (), limit, causal=False, pooling=Pooling(_mode(pooling), normalizes)),
        writer=_Writer(
            tokenizer=PromptTokenizer(original, Cut("", "", "")),
            before=tokens[: is_special.index(0)],
            after=tokens[len(tokens) - is_special[::-1].index(0) :],
            opening=opening,
            lower_case=bool(lengths.get("do_lower_case")),
        ),
        temperature=1.0,
        calibrated=False,
        max_options=0,
        untrained_types=KINDS,
    )


def _optional(source: Source, file: str) -> dict[str, Any]:
    return source.read_json(file) if (source.folder / file).is_file() else {}


def _modules(source: Source) -> tuple[str, bool]:
    """Returns the name of the pooling's config, and whether the pooled vector is scaled to a length of 1."""
    try:
        modules = documents.parse((source.folder / MODULES).read_bytes(), MODULES)
        kinds, paths = [module["type"].rpartition(".")[2] for module in modules], [module["path"] for module in modules]
    except (OSError, DataError, LookupError, TypeError, AttributeError):
        raise source.refuse(MODULES, "should be a JSON array of modules, each with a type and a path") from None
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]) or paths[0]:
        raise source.refuse(
            MODULES,
            f"has {', '.join(kinds)}. Sayso runs a Transformer in the top folder, then Pooling, and perhaps Normalize",
        )
    return f"{paths[1]}/{CONFIG}", "Normalize" in kinds


def _mode(config: release.Config) -> PoolingMode:
    flags = [key for key, value in config.values.items() if key.startswith("pooling_mode_") and value]
    named = config.get("pooling_mode") or [_FLAGS.get(flag, flag.removeprefix("pooling_mode_")) for flag in flags]
    modes = named if isinstance(named, list) else [named]
    if len(modes) != 1 or modes[0] not in get_args(PoolingMode):
        raise config.refuse(f"pools by {modes}, and Sayso runs one of {', '.join(get_args(PoolingMode))}")
    return cast(PoolingMode, modes[0])
