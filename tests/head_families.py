"""Small releases of the families that have a network of their own: classifiers, Laya, Kev and Clef.

Their weights are large enough to give uneven answers, since equal ones would agree with any oracle.
"""

import json
from functools import partial

from tests import families, makers, releases
from tests.families import write_json

BART, MODERNBERT = "facebook/bart-large-mnli", "answerdotai/ModernBERT-base"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CLASSES = ["billing", "shipping", "other"]
KEV_TOKENS = ["<|fim_prefix|>", "<|fim_middle|>", "<|box_start|>", "<|box_end|>", "<|fim_suffix|>"]
LAYA = {
    "encoder": MODERNBERT,
    "head_layers": 2,
    "act_costs": {"ask": 0.1},
    "temperature": [1.6369, 1.2514, 1.9834],
    "temperature_by_options": {"choice:2": 1.9064, "choice:3-5": 1.7602, "choice:11+": 0.1006},
}


def bert(folder, classes, architecture="BertForSequenceClassification", **config):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 128}
    names = {"id2label": dict(enumerate(classes)), "label2id": {name: at for at, name in enumerate(classes)}}
    config = transformers.BertConfig(**sizes, **names, **config, initializer_range=0.25)
    getattr(transformers, architecture)(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(releases.download(releases.MINILM)).save_pretrained(folder)
    return folder


def bert_nli(folder):
    """Unlike BART, it reads token types, and has two classes with entailment first."""
    return bert(folder, ["ENTAILMENT", "not_entailment"])


def sentence_bert(folder):
    bert(folder, ["LABEL_0", "LABEL_1"], "BertModel")
    modules = [{"type": "models.Transformer", "path": ""}, {"type": "models.Pooling", "path": "pooling"}]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "pooling").mkdir()
    write_json(folder / "pooling/config.json", pooling_mode="mean")
    return folder


def with_only_vocab_txt(folder):
    """Older BERT checkpoints were saved so."""
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    (folder / "vocab.txt").write_text("".join(f"{word}\n" for word in sorted(vocabulary, key=vocabulary.get)))
    (folder / "tokenizer.json").unlink()
    return folder


def laya(folder, encoder=None, tokenizer=None, **config):
    """The makers' own model class, by default over ModernBERT-base's real weights."""
    import torch
    import transformers
    from safetensors.torch import save_file

    torch.manual_seed(0)
    if encoder is None:
        inner = transformers.AutoModel.from_pretrained(releases.download(MODERNBERT))
    else:
        inner = transformers.ModernBertModel(transformers.ModernBertConfig(**encoder))
    model = makers.module("laya.common").DecisionModel(inner)
    with torch.no_grad():
        # The makers' class starts its layers as copies of one.
        for parameter in model.head.layers[1].parameters():
            parameter.copy_(parameter.flip(0))
        model.scorer[3].weight *= 20
    inner.config.save_pretrained(folder / "encoder")
    (tokenizer or transformers.AutoTokenizer.from_pretrained(releases.download(MODERNBERT))).save_pretrained(
        folder / "tokenizer"
    )
    save_file(model.state_dict(), folder / "model.safetensors")
    write_json(folder / "rl_agent_config.json", **LAYA | config)
    return folder


def small_laya(folder):
    """It has the multilingual release's limits, and no temperatures."""
    sizes = {"hidden_size": 128, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 128}
    limits = {"max_len": 1024, "head_max_len": 256, "temperature": [1, 1, 1], "temperature_by_options": {}}
    return laya(folder, sizes | {"initializer_range": 0.1}, **limits)


def kev(folder, *, hybrid=True, whole=False, shape=()):
    """Its base lies in `base`. A hybrid one has the multimodal layout, as Qwen3.5's bases do."""
    import torch
    import transformers

    if hybrid:
        model = releases.hybrid_model(multimodal=True, tie_word_embeddings=True, **dict(shape))
    else:
        torch.manual_seed(0)
        sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 64}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
        model = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(vocab_size=49216, **sizes, **heads))
    tokenizer = families.add_processor(base := releases.save(model, folder / "base"))
    tokenizer.add_tokens(KEV_TOKENS, special_tokens=True)
    tokenizer.save_pretrained(base)
    text = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32).model
    if whole:
        text.to(torch.bfloat16).save_pretrained(folder)
    else:
        releases.write_adapter(text, folder, 16)
    torch.manual_seed(3)
    head = {
        name: 2 * tensor
        for name, tensor in makers.kev("model").PointerHead(text.config.hidden_size).state_dict().items()
    }
    fields = {"weights": "full", "weights_dtype": "bf16"} if whole else {"lora": 16}
    torch.save({"base": str(base), "head": head, "temperature": 1.3, **fields}, folder / "head.pt")
    return folder


def clef(folder, shape=()):
    import torch
    from safetensors.torch import save_file

    model = releases.hybrid_model(multimodal=True, **dict(shape))
    families.add_processor(releases.save(model, folder, max_shard_size="30MB"))
    sizes = {
        "hidden_size": model.config.text_config.hidden_size,
        "width": 64,
        "routing_layers": 2,
        "layers": 2,
        "heads": 4,
        "feedforward": 96,
    }
    torch.manual_seed(3)
    head = makers.clef().JointSchemaHead(**sizes)
    with torch.no_grad():
        # As initialised, all the norms are alike, and one could stand in for another.
        for name, parameter in head.named_parameters():
            if "norm" in name:
                parameter += 0.2 * torch.randn_like(parameter)
        head.prior_logit_scale.fill_(2.5), head.joint_logit_scale.fill_(2), head.residual_gate.fill_(0.5)
    save_file(
        {name: tensor.bfloat16() for name, tensor in head.state_dict().items()}, folder / "joint_head.safetensors"
    )
    (folder / "joint_head_config.json").write_text(json.dumps(sizes))
    return folder


# These answer only some questions, and each has tests of its own.
OWN_MODELS = {
    "classifier": partial(bert, classes=CLASSES),
    "reranker": partial(bert, classes=["LABEL_0"]),
    "plain-bert": partial(bert, classes=["LABEL_0", "LABEL_1"], architecture="BertForMaskedLM"),
    "sentence-bert": sentence_bert,
}
BUILDERS = {
    **OWN_MODELS,
    "nli": lambda _: releases.download(BART),
    "nli-bert": bert_nli,
    "laya": laya,
    "laya-small": small_laya,
    "kev": kev,
    "kev-whole": partial(kev, whole=True),
    "kev-attention": partial(kev, hybrid=False),
    "clef": clef,
}
