"""Small releases in the layouts of the families that answer with labels, built at test time."""

import json
from functools import partial

from tests import releases

BARE_WORDS = ["false", "true", *"012345", *"ABCDEFGHIJKLMNOP"]
RANGES = {"noul": [0, 2], "score": [2, 8], "choice": [8, 24]}
BIAS = [0.3 * (-1) ** slot + 0.01 * slot for slot in range(24)]
# What Qwen3.5's template writes for a system and a user message, with thinking off.
QWEN_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text or '<|vision_start|><|image_pad|><|vision_end|>' }}{% endfor %}"
    "{% endif %}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
)


def write_json(path, **fields):
    path.write_text(json.dumps(fields))


def add_processor(folder):
    """Qwen3.5's, over SmolLM2's tokenizer."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(releases.tokenizer_folder())
    tokenizer.add_tokens(list(releases.VISION_TOKENS.values()), special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = QWEN_TEMPLATE
    pixels = {"patch_size": 16, "size": {"shortest_edge": 65536, "longest_edge": 16777216}}
    pixels |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    images, videos = transformers.Qwen2VLImageProcessor(**pixels), transformers.Qwen3VLVideoProcessor(**pixels)
    transformers.Qwen3VLProcessor(images, tokenizer, videos, chat_template=QWEN_TEMPLATE).save_pretrained(folder)
    return tokenizer


def save_tensors(path, **shapes):
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(2)
    save_file({name: 0.03 * torch.randn(shape) for name, shape in shapes.items()}, path)


def jev(folder):
    """As JEV-27B-VL is: the base in shards at the top, and the adapter and a head for other runtimes beside it."""
    releases.save(releases.hybrid_model(multimodal=True), folder, max_shard_size="30MB")
    ids = add_processor(folder).convert_tokens_to_ids(BARE_WORDS)
    releases.write_adapter(releases.load_base(folder), folder / "adapter_vllm", 8)
    slots = {"ranges": RANGES, "verbalizers": BARE_WORDS, "template_version": "bare-v1"}
    write_json(folder / "adapter_vllm/decision_head.json", bias=BIAS, verbalizer_ids=ids, slots=slots)
    write_json(folder / "calibration.json", version=1, per_kind={"noul": 0.5, "choice": 0.7})
    write_json(folder / "judge_config.json", slots=slots, verbalizer_ids=ids, weights_mode="unmerged")
    save_tensors(folder / "head.safetensors", **{"proj.weight": (24, 256), "proj.bias": (24,)})
    return folder


def bonsai(folder):
    """Its own weights are GGUF, so a base in safetensors lies in `base`. The adapter is of a model with no head."""
    from transformers import AutoTokenizer

    base = releases.tiny_hybrid(folder / "base")
    releases.write_adapter(releases.load_base(base).model, folder / "peft", 8)
    save_tensors(folder / "head.safetensors", weight=(24, 256), bias=(24,))
    (folder / "adapter.gguf").write_bytes(b"GGUF")
    ids = AutoTokenizer.from_pretrained(base).convert_tokens_to_ids(BARE_WORDS)
    fields = {"head_bias": BIAS, "per_kind_temperature": {"noul": 0.6, "score": 0.8, "choice": 0.5}}
    write_json(folder / "decision.json", verbalizer_ids=ids, ranges=RANGES, lora_r=8, head=True, **fields)
    return folder


def readout(folder, *, layers, sealed, shape=(), **config):
    """Only where attention comes before the last layer does it matter whether it is causal."""
    import torch

    model = releases.hybrid_model(
        multimodal=True, **{"num_hidden_layers": layers, "tie_word_embeddings": sealed, **dict(shape)}
    )
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            # As initialised, attention adds too little for its direction to show through bfloat16.
            if name.endswith("self_attn.o_proj.weight"):
                parameter *= 4
    releases.save(model.model, folder)
    tokenizer = add_processor(folder)
    save_tensors(folder / "readout.safetensors", weight=(255, model.config.text_config.hidden_size))
    codes = releases.single_token_codes(tokenizer)
    ids = tokenizer.convert_tokens_to_ids(codes)
    write_json(folder / "decision_config.json", format_version=1, codes=codes, token_ids=ids, **config)
    return releases.seal(folder) if sealed else folder


def decider(folder, shape=()):
    releases.tiny_hybrid(folder, tie_word_embeddings=True, **dict(shape))
    temperatures = {"temperature": 0.7, "temperature_by_type": {"noul": 0.5, "score": 0.3}}
    flags = {"isolated_levels": True, "neutralize_none": False, "schema_first": False}
    write_json(folder / "decider_config.json", max_options=255, max_state_tokens=32768, **temperatures, **flags)
    return folder


def decider_with_images(folder):
    """It has the chat layout. Its text model is at the top, and the rest of a multimodal one is in `vision`."""
    import torch
    from safetensors.torch import save_file
    from transformers import Qwen3_5ForCausalLM

    whole = releases.hybrid_model(multimodal=True, tie_word_embeddings=True).to(torch.bfloat16)
    text = Qwen3_5ForCausalLM(whole.config.text_config)
    text.model.load_state_dict(whole.model.language_model.state_dict())
    releases.save(text, folder)
    whole.config.save_pretrained(folder / "vision")
    tokenizer = add_processor(folder / "vision")
    # The makers need this to be one token before a word, as Qwen has it. They also close an open block for thinking.
    tokenizer.add_tokens(["\n\n"])
    tokenizer.chat_template = QWEN_TEMPLATE.replace("\n</think>\n\n", "{{ '' }}")
    tokenizer.save_pretrained(folder)
    visual = {name: tensor for name, tensor in whole.state_dict().items() if name.startswith("model.visual.")}
    save_file(visual, folder / "vision/visual.safetensors")
    write_json(folder / "decider_config.json", layout="chat", images=True, temperature=0.4, isolated_levels=True)
    return folder


def lora(folder, *, multimodal):
    """A user's fine-tune, trained through `AutoModelForCausalLM`. On a multimodal base, that renames its layers."""
    import torch
    from transformers import AutoModelForCausalLM

    base = (
        releases.tiny_hybrid(folder / "base", multimodal=True) if multimodal else releases.tiny_llama(folder / "base")
    )
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    releases.write_adapter(model, folder, 8, update_scale=2, with_head=not multimodal)
    return folder


PPLX = {"base_model": "Qwen/Qwen3.8-27B", "revision": "0" * 40, "temperature": 0.8}
NON_CAUSAL = {"attention_mode": "noncausal_full_attention", "pooling": "last"}
D3 = {"format_id": "d3-code-readout-v1", "prompt": "d3", "max_length": None}
BUILDERS = {
    "jev": jev,
    "bonsai": bonsai,
    "pplx": partial(readout, layers=4, sealed=True, **PPLX),
    "pplx-noncausal": partial(readout, layers=8, sealed=True, **PPLX, **NON_CAUSAL),
    "d3": partial(readout, layers=8, sealed=False, **D3, **NON_CAUSAL),
    "decider": decider,
}
MORE_BUILDERS = {
    "decider-images": decider_with_images,
    "lora": partial(lora, multimodal=False),
    "lora-hybrid": partial(lora, multimodal=True),
}


def settings(name, folder):
    return {"base_model": str(folder / "base")} if name == "bonsai" else {}
