"""Releases with random weights, in the shapes of published models or in small ones."""

import json
from pathlib import Path
from typing import Any

from benchmarks.gpu_check.check import Check
from benchmarks.setup import hybrid_shape
from tests import families, head_families, releases

_QWEN_VOCABULARY = 248_320
# Room for the tokens that a family adds to the tokenizer.
_SPARE_TOKENS = 64
_ENCODER_FIELDS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
_MODERNBERT_LARGE, _MINILM, _SMALL_ENCODER = (28, 1024, 2624, 16), (6, 384, 1536, 12), (3, 128, 128, 2)


def use_tokenizer(check: Check, folder: Path) -> None:
    """Copies the tokenizer. For real shapes it is filled up to Qwen3.5's size, with tokens that no text has."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.save_pretrained(check.tokenizer, save_jinja_files=False)
    # Without a class's name, some releases of transformers would choose one by the model's type.
    releases.edit_json(check.tokenizer / "tokenizer_config.json", tokenizer_class="TokenizersBackend")
    (check.tokenizer / "tokenizer.json").rename(plain := check.tokenizer / "plain.json")
    whole = json.loads(plain.read_bytes())
    words = whole["model"]["vocab"]
    if check.is_real and len(words) == len(tokenizer):
        words |= {f"unused-{at}": at for at in range(len(words), _QWEN_VOCABULARY - _SPARE_TOKENS)}
    (check.tokenizer / "tokenizer.json").write_text(json.dumps(whole))


def qwen(check: Check, size: str = "0.8B") -> dict[str, Any]:
    """Returns the changes to `releases.HYBRID` that give Qwen3.5 of this size."""
    from tokenizers import Tokenizer

    tokens = Tokenizer.from_file(str(check.tokenizer / "tokenizer.json")).get_vocab_size() + _SPARE_TOKENS
    if check.is_real:
        return hybrid_shape(size) | {"vocab_size": max(tokens, _QWEN_VOCABULARY), "damping": 16}
    return hybrid_shape("small") | {"vocab_size": tokens}


def chat_model(check: Check, size: str) -> Path:
    import torch

    # A GPU draws four billion random numbers in a moment.
    with torch.device(check.device):
        model = releases.hybrid_model(multimodal=True, tie_word_embeddings=True, **qwen(check, size))
    return releases.save(model, check.folder(size))


def jade(check: Check, folder: Path) -> Path:
    return releases.jade_with_large_logits(
        folder, head_rank=256, multimodal=True, tie_word_embeddings=True, **qwen(check)
    )


def decider(check: Check, folder: Path) -> Path:
    return families.decider(folder, qwen(check))


def kev(check: Check, folder: Path) -> Path:
    return head_families.kev(folder, shape=qwen(check))


def clef(check: Check, folder: Path) -> Path:
    return head_families.clef(folder, qwen(check))


def d3(check: Check, folder: Path) -> Path:
    shape = qwen(check)
    families.BUILDERS["d3"](folder, shape=shape | {"num_hidden_layers": max(shape["num_hidden_layers"], 8)})
    # Its prompt ends in two newlines, and only Qwen's rule for splitting text keeps those apart from the answer.
    releases.edit_json(folder / "tokenizer_config.json", tokenizer_class="Qwen3_5Tokenizer")
    return folder


def laya(check: Check, folder: Path) -> Path:
    tokenizer = _encoder_tokenizer(check)
    return head_families.laya(folder, _encoder(check, tokenizer, _MODERNBERT_LARGE), tokenizer)


def nli(check: Check, folder: Path) -> Path:
    import torch
    import transformers

    torch.manual_seed(0)
    tokenizer, classes = _encoder_tokenizer(check), ["entailment", "neutral", "contradiction"]
    labels = {"id2label": dict(enumerate(classes)), "label2id": {name: at for at, name in enumerate(classes)}}
    sizes = _encoder(check, tokenizer, _MODERNBERT_LARGE)
    model = transformers.ModernBertForSequenceClassification(
        transformers.ModernBertConfig(classifier_pooling="mean", **sizes, **labels)
    )
    with torch.no_grad():
        # As initialised, every answer would be even, and so agree with any oracle.
        model.classifier.weight *= 8
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def minilm(check: Check, folder: Path) -> Path:
    import transformers

    tokenizer = _encoder_tokenizer(check)
    config = transformers.BertConfig(**_encoder(check, tokenizer, _MINILM))
    transformers.BertModel(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    modules = [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for at, (path, kind) in enumerate(kinds.items())
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    pooling = {"word_embedding_dimension": config.hidden_size, "pooling_mode_mean_tokens": True}
    families.write_json(folder / "1_Pooling/config.json", **pooling)
    families.write_json(folder / "sentence_bert_config.json", max_seq_length=256)
    return folder


def _encoder(check: Check, tokenizer: Any, real: tuple[int, ...]) -> dict[str, int]:
    sizes = dict(zip(_ENCODER_FIELDS, real if check.is_real else _SMALL_ENCODER, strict=True))
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("pad", "cls", "sep")}
    return sizes | ids | {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": None}


def _encoder_tokenizer(check: Check) -> Any:
    """The given tokenizer, with the tokens that BERT puts around a text."""
    from tokenizers.processors import TemplateProcessing
    from transformers import PreTrainedTokenizerFast

    special = {f"{name}_token": f"[{name.upper()}]" for name in ("pad", "cls", "sep", "mask")}
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_file=str(check.tokenizer / "plain.json"),
        model_input_names=["input_ids", "attention_mask"],
        model_max_length=8192,
        **special,
    )
    around = [("[CLS]", tokenizer.cls_token_id), ("[SEP]", tokenizer.sep_token_id)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("[CLS] $A [SEP]", "[CLS] $A [SEP] $B [SEP]", around)
    return tokenizer
