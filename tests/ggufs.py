"""Llama models, their adapters and SmolVLM's vision encoder as GGUF files in float32, and llama-server to run them."""

import json
from contextlib import contextmanager

import gguf
from safetensors.torch import load_file

from tests.commands import listening, program


def _write(writer, tensors):
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor.float().contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.path


def _text_config(folder):
    from transformers import AutoConfig

    return AutoConfig.from_pretrained(folder).get_text_config()


def _renamed(name, config):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    return names.get_name(name.replace("model.text_model.", "model."), try_suffixes=(".weight",))


def _paired(name, rows, config):
    """llama.cpp rotates neighbouring dimensions of a head, where transformers rotates its halves."""
    if "attn_q" not in name and "attn_k" not in name:
        return rows
    return rows.reshape(-1, 2, config.head_dim // 2, rows.shape[1]).transpose(1, 2).reshape(rows.shape)


def model(folder, path):
    config, writer = _text_config(folder), gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    added = {token["id"]: token["content"] for token in tokenizer["added_tokens"]}
    pieces = {index: piece for piece, index in tokenizer["model"]["vocab"].items()} | added
    ids = range(config.vocab_size)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([pieces.get(index, f"[PAD{index}]") for index in ids])
    writer.add_token_types([gguf.TokenType.CONTROL if index in added else gguf.TokenType.NORMAL for index in ids])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_add_bos_token(False)

    tensors = {_renamed(name, config): tensor for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors = {name: _paired(name, tensor, config) for name, tensor in tensors.items() if name}
    # An adapter can change the head only if that is a tensor of its own.
    _write(writer, {"output.weight": tensors["token_embd.weight"]} | tensors)
    return path


def adapter(folder, base, path):
    config, writer = _text_config(base), gguf.GGUFWriter(path, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", json.loads((folder / "adapter_config.json").read_text())["lora_alpha"])
    tensors = {}
    for key, tensor in load_file(folder / "adapter_model.safetensors").items():
        layer, side = key.removeprefix("base_model.model.").removesuffix(".weight").split(".lora_")
        name = _renamed(f"{layer}.weight", config)
        tensors[f"{name}.lora_{side.lower()}"] = _paired(name, tensor, config) if side == "B" else tensor
    _write(writer, tensors)
    return path


def vision_encoder(folder, path):
    """It takes each picture as one tile of half the side, which is a quarter of the work."""
    config, writer = json.loads((folder / "config.json").read_text()), gguf.GGUFWriter(path, "clip")
    vision = config["vision_config"]
    writer.add_type("mmproj")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("idefics3")
    writer.add_vision_projection_dim(config["text_config"]["hidden_size"])
    writer.add_vision_projector_scale_factor(config["scale_factor"])
    writer.add_vision_image_size(vision["image_size"] // 2)
    writer.add_vision_preproc_image_size(vision["image_size"] // 2)
    writer.add_vision_patch_size(vision["patch_size"])
    writer.add_vision_embedding_length(vision["hidden_size"])
    writer.add_vision_feed_forward_length(vision["intermediate_size"])
    writer.add_vision_block_count(vision["num_hidden_layers"])
    writer.add_vision_head_count(vision["num_attention_heads"])
    writer.add_vision_attention_layernorm_eps(vision["layer_norm_eps"])
    writer.add_vision_use_gelu(True)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, vision["num_hidden_layers"])
    tensors = load_file(folder / "model.safetensors")
    [positions] = (name for name in tensors if "position_embedding" in name)
    side = vision["image_size"] // vision["patch_size"]
    tensors[positions] = tensors[positions].unflatten(0, (side, side))[::2, ::2].flatten(0, 1)
    seeing = [name for name in tensors if "vision_model" in name or "connector" in name]
    _write(writer, {names.get_name(name, try_suffixes=(".weight", ".bias")): tensors[name] for name in seeing})
    return path


@contextmanager
def llama_server(file, *flags):
    exact = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")
    size = ("--threads", 1, "--parallel", 2, "--ctx-size", 4096, "--no-warmup")
    command = [program("llama-server"), "--model", file, "--host", "127.0.0.1", "--offline", *exact, *size, *flags]
    with listening(command, "all slots are idle") as server:
        yield server
