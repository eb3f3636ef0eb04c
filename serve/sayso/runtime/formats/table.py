"""The table of families, and which of them a checkpoint belongs to. Only its small files are read to tell."""

import re
from collections.abc import Callable

from sayso.runtime.checkpoint.backbone import CONFIG
from sayso.runtime.checkpoint.source import Source
from sayso.runtime.formats.sentence_transformers import MODULES, read_modules

CHAT = "instruct:Instruct"
MULTI_LABEL = "multi_label_classification"
_TEMPLATE_FIELDS = {"labels", "temperature", "noul_options", "sanitize_control_tokens", "adapter", "chat_template"}
BONSAI_FIELDS = {"head_bias", "per_kind_temperature", "verbalizer_ids", "ranges"}


def _is_in_transformers_format(source: Source) -> bool:
    """Bonsai has a file of the same name, with other fields."""
    fields = source.optional_json("decision.json").keys()
    has_template = (source.folder / "decision_template.jinja").is_file()
    return bool(has_template or fields & _TEMPLATE_FIELDS) and not fields & BONSAI_FIELDS


def _is_classifier(source: Source) -> bool:
    return "ForSequenceClassification" in str(source.optional_json(CONFIG).get("architectures"))


def class_names(source: Source) -> list[str]:
    """Returns a classifier's classes in the order of its scores. transformers makes up the names that are missing."""
    config = source.optional_json(CONFIG)
    try:
        names = config.get("id2label") or {at: name for name, at in (config.get("label2id") or {}).items()}
        by_id = {int(at): str(name) for at, name in names.items()}
        return [by_id[at] for at in range(len(by_id))] or [f"LABEL_{at}" for at in range(config.get("num_labels", 2))]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise source.refuse(CONFIG, "id2label should name the classes by their numbers, from 0") from None


def _is_nli(source: Source) -> bool:
    config = source.optional_json(CONFIG)
    return _is_classifier(source) and "'entail" in str([config.get("label2id"), config.get("id2label")]).lower()


def _is_reranker(source: Source) -> bool:
    is_multi_label = source.optional_json(CONFIG).get("problem_type") == MULTI_LABEL
    return _is_classifier(source) and len(class_names(source)) == 1 and not is_multi_label


def _is_plain_encoder(source: Source) -> bool:
    """It is of a kind that fills in masked words, whichever head it was saved with."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    config = source.optional_json(CONFIG)
    writes = config.get("is_decoder") or config.get("is_encoder_decoder")
    return str(config.get("model_type")) in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not writes


def _is_sentence_encoder(source: Source) -> bool:
    """sentence-transformers writes modules.json for a CrossEncoder too, which is a classifier with no other module."""
    if not (source.folder / MODULES).exists():
        return False
    return not (_is_classifier(source) and read_modules(source) == [("Transformer", "")])


# Each family's module in families/ and its class, with the file or the test that marks it. The first match reads it.
_FAMILIES: dict[str, str | Callable[[Source], bool]] = {
    "jade:Jade": "vllm-adapter",
    "readout:Readout": "readout.safetensors",
    "jev:Jev": "adapter_vllm",
    "decider:Decider": "decider_config.json",
    "laya:Laya": "rl_agent_config.json",
    "kev:Kev": "head.pt",
    "clef:Clef": "joint_head_config.json",
    "template:Template": _is_in_transformers_format,
    "bonsai:Bonsai": "decision.json",
    "sentence_encoder:SentenceEncoder": _is_sentence_encoder,
    "instruct:Lora": "adapter_config.json",
    "nli:Nli": _is_nli,
    "cross_encoder:CrossEncoder": _is_reranker,
    "classifier:Classifier": _is_classifier,
    "plain_encoder:PlainEncoder": _is_plain_encoder,
}
# These files mark decision models that Sayso cannot run. Most would load as one of the families, and answer wrongly.
_OTHER_MODELS = {
    "joint_config.json": "a joint decision checkpoint",
    "vllm_readout.json": "a JEV v1.1 checkpoint",
    "lev_release.json": "Lev",
    "schema_config.json": "Nimble",
    "helper/shim.py": "OpenJev",
    "open_jev_config.json": "Open-Jev",
    "jevk5_config.json": "JevK5",
    "julia_config.json": "Julia",
    "vega_config.json": "Vega",
    "marker_calibration.json": "Von",
    "calibrator.json": "RLCD",
}
# These have no file of their own. Each pattern is sought in the model's name and in its config.
_OTHER_NAMES = {"OneJev-": "OneJev", "Intern-Decision": "Intern-Decision", r"\bDecision-[12]\.0": "Decision 1 or 2"}
_OTHER_CONFIGS = {
    r"\.D1\w*Model": "d1",
    "'model_type': 'decision2'": "Decision 2",
    "'knowline_config': (?!None)": "KnowLine",
    "'(baseten_)?modeling_overrides': (?!None)|ForSlotDecision'": "a slot decision model",
    "'NemotronForDecision'": "Nemotron Decision",
    "'KananaVDecideModel'": "Kanana-2-v-decide",
    "'DiffusionGemmaForBlockDiffusion'": "DiffusionGemma",
    "ForJointSchema'|'joint_head_config': {": "a Clef checkpoint without joint_head_config.json",
    "'D3ForSequenceClassification'|'decision_config': {": "a d3 checkpoint without readout.safetensors",
    "ForDecision'": "a decision head that transformers has saved in its own layout",
    r"'architectures': \[[^]]*Deci(de|sion)": "a decision model of an unknown kind",
}
# These families run any model of a kind, so a part of another checkpoint would go unnoticed beside them.
_GENERAL = ("instruct", "template", "plain_encoder")
# No file of their own marks these, so a decision model could pass for one of them.
_BY_CONFIG = (*_GENERAL, "nli", "cross_encoder", "classifier", "sentence_encoder")
_FRAGMENTS = {
    "decision_config.json": "a decision checkpoint with neither vllm-adapter nor readout.safetensors",
    "judge_config.json": "a JEV checkpoint without adapter_vllm",
    "peft": "a Bonsai checkpoint without decision.json",
    "head.safetensors": "a checkpoint with a trained head, and without the file that describes it",
    "joint_head.safetensors": "a Clef checkpoint without joint_head_config.json",
}


def family_of(source: Source) -> str:
    """Returns the module and the class that read the checkpoint, or refuses one that none of them can."""

    def has(marker: str | Callable[[Source], bool]) -> bool:
        return marker(source) if callable(marker) else (source.folder / marker).exists()

    def refuse(where: str, what: str) -> Exception:
        return source.refuse(where, f"this marks {what}, which Sayso cannot run")

    family = next((name for name, marker in _FAMILIES.items() if has(marker)), CHAT)
    module, config = family.partition(":")[0], source.optional_json(CONFIG)
    is_gemma = "gemma" in str(config.get("model_type") or source.optional_json("adapter/adapter_config.json")).lower()
    if has("judge_config.json") and (is_gemma or source.optional_json("judge_config.json").get("softcap")):
        raise refuse("judge_config.json", "GEV, the JEV on Gemma")
    for file, what in (_OTHER_MODELS | (_FRAGMENTS if module in _GENERAL else {})).items():
        if has(file):
            raise refuse(file, what)
    # d1 has the config of LFM2-VL, which is a chat model, and ships the prompt that it was trained with.
    if str(config.get("model_type")).startswith("lfm") and has("prompt.py"):
        raise refuse("prompt.py", "d1")
    for pattern, what in _OTHER_CONFIGS.items() if module in _BY_CONFIG else ():
        if re.search(pattern, str(config)):
            raise refuse(CONFIG, what)
    for pattern, what in _OTHER_NAMES.items() if family == CHAT else ():
        if re.search(pattern, source.name.rpartition("/")[2]):
            raise refuse("its name", what)
    return family
