"""Small models and JADE-layout releases, built at test time."""

import hashlib
import itertools
import json
import os
import shutil
import string
from pathlib import Path

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
# If it is set, it names the folder of a tokenizer that every release gets in place of SmolLM2's.
TOKENIZER_VARIABLE = "SAYSO_TEST_TOKENIZER"
TEMPERATURE = 0.288644
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
RECURRENT = ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"]
# By their names in Qwen's config. They follow the tokenizer's own vocabulary.
VISION_TOKENS = {
    "vision_start": "<|vision_start|>",
    "vision_end": "<|vision_end|>",
    "image": "<|image_pad|>",
    "video": "<|video_pad|>",
}

# Qwen3.5's proportions: three recurrent layers to one of attention, with its real recurrent head sizes.
HYBRID = {
    "vocab_size": 49152,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 8192,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10_000_000,
        "partial_rotary_factor": 0.25,
        "mrope_section": [6, 5, 5],
        "mrope_interleaved": True,
    },
    "eos_token_id": 2,
}


def download(name=SMOL):
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "merges.txt"]))


def tokenizer_folder():
    return Path(os.environ.get(TOKENIZER_VARIABLE) or download())


def save(model, folder, **options):
    import torch

    model.to(torch.bfloat16).save_pretrained(folder, **options)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(tokenizer_folder() / name, folder / name)
    return folder


def tiny_llama(folder):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=49152,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=8192,
        initializer_range=0.1,
    )
    return save(LlamaForCausalLM(config), folder)


def tiny_hybrid(folder, **options):
    return save(hybrid_model(**options), folder)


def hybrid_model(*, multimodal=False, damping=1, **changes):
    """`multimodal` gives the layout of the real bases, with the text model under `model.language_model`.

    `damping` divides what the recurrent and the feed-forward layers add. Without it, a deep model of random weights
    magnifies bfloat16's rounding to a tenth of its logits' spread, several times what a trained model does.
    """
    import torch
    import transformers
    from tokenizers import Tokenizer

    torch.manual_seed(0)
    text = HYBRID | changes
    if multimodal:
        vision = {
            "depth": 1,
            "hidden_size": 64,
            "intermediate_size": 64,
            "num_heads": 2,
            "out_hidden_size": text["hidden_size"],
        }
        tokenizer = Tokenizer.from_file(str(tokenizer_folder() / "tokenizer.json"))
        tokenizer.add_special_tokens(list(VISION_TOKENS.values()))
        ids = {f"{name}_token_id": tokenizer.token_to_id(token) for name, token in VISION_TOKENS.items()}
        tied = text.get("tie_word_embeddings", False)
        text |= {"vocab_size": changes.get("vocab_size", 49216)}
        config = transformers.Qwen3_5Config(text_config=text, vision_config=vision, tie_word_embeddings=tied, **ids)
        model = transformers.Qwen3_5ForConditionalGeneration(config)
    else:
        model = transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**text))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            # As initialised, the recurrent layers forget within a few tokens, and a lost state would go unnoticed.
            if name.endswith("A_log"):
                parameter.fill_(-6.0)
            elif name.endswith(("out_proj.weight", "down_proj.weight")):
                parameter /= damping
    return model


def load_base(folder):
    import torch
    import transformers

    [architecture] = json.loads((Path(folder) / "config.json").read_text())["architectures"]
    return getattr(transformers, architecture).from_pretrained(folder, dtype=torch.float32).eval()


def single_token_codes(tokenizer):
    letters = string.ascii_uppercase
    candidates = [*letters, *(a + b for a, b in itertools.product(letters, letters))]
    return [code for code in candidates if len(tokenizer.encode(code, add_special_tokens=False)) == 1][:255]


def write_adapter(model, folder, rank, head_rank=None, update_scale=1, with_head=True):
    """A random one on every linear layer of the text model, written by PEFT. Every layer has the scale 2."""
    import torch
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(1)
    present = {name.rpartition(".")[2] for name, _ in model.named_modules() if "visual" not in name}
    targets = [target for target in (*ATTENTION, *RECURRENT, *["lm_head"] * with_head) if target in present]
    head = {"rank_pattern": {"lm_head": head_rank}, "alpha_pattern": {"lm_head": 2 * head_rank}} if head_rank else {}
    model = get_peft_model(model, LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets, **head))
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if "lora_B" in key:
                parameter.normal_(std=0.02 * update_scale * (8 / parameter.shape[1]) ** 0.5)
    model.save_pretrained(folder, save_embedding_layers=False)


def jade(folder, base, *, rank=8, head_rank=None, update_scale=1, name=None, revision="0" * 40):
    from transformers import AutoTokenizer

    write_adapter(load_base(base), folder / "vllm-adapter", rank, head_rank, update_scale)
    tokenizer = AutoTokenizer.from_pretrained(base)
    codes = single_token_codes(tokenizer)
    config = {
        "base_model": name or str(base),
        "revision": revision,
        "codes": codes,
        "token_ids": [tokenizer.encode(code, add_special_tokens=False)[0] for code in codes],
        "temperature": TEMPERATURE,
    }
    (folder / "decision_config.json").write_text(json.dumps(config))
    return seal(folder)


def jade_with_large_logits(folder, *, rank=8, head_rank=None, **options):
    """Every logit is about 40, as a trained model's are, and there bfloat16 has steps of 0.25. The base lies beside it.

    The hidden state's first number is the same for every token and no layer writes to it. The last norm scales it up.
    """
    import torch

    model = hybrid_model(**options)
    decoder, head = model.get_decoder(), model.get_output_embeddings()
    writers = ("o_proj", "out_proj", "down_proj")
    with torch.no_grad():
        decoder.embed_tokens.weight[:, 0] = head.weight[:, 0] = 2**-4
        for name, layer in decoder.named_modules():
            if name.endswith(writers):
                layer.weight[0] = 0
        hidden = decoder(torch.arange(100, 164)[None], use_cache=False).last_hidden_state[0, -1]
        decoder.norm.weight[0] = 40 / (hidden[0] * head.weight[0, 0])
    release = jade(folder / "jade", save(model, folder / "base"), rank=rank, head_rank=head_rank)

    def spare_the_first_number(tensors):
        for name, tensor in tensors.items():
            if name.endswith(tuple(f"{writer}.lora_B.weight" for writer in writers)):
                tensor[0] = 0
            elif name.endswith("lm_head.lora_A.weight"):
                tensor[:, 0] = 0
        return tensors

    return edit_adapter(release, spare_the_first_number)


def seal(folder):
    """Writes the manifest for the files as they are now."""
    files = {
        path.relative_to(folder).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in sorted(folder.rglob("*"))
        if path.is_file() and path.name != "release-manifest.json"
    }
    (folder / "release-manifest.json").write_text(json.dumps({"release_id": "test-release", "files": files}))
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def without_patterns(release):
    """The config then gives no hint of a head with a rank of its own, and PEFT cannot load the adapter."""
    edit_json(release / "vllm-adapter/adapter_config.json", rank_pattern={}, alpha_pattern={})
    return seal(release)


def edit_adapter(release, change):
    """`change` takes the adapter's tensors and returns the new ones."""
    from safetensors.torch import load, save_file

    path = release / "vllm-adapter" / "adapter_model.safetensors"
    save_file(change(load(path.read_bytes())), path)
    return seal(release)
