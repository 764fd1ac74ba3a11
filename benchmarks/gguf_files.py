"""A Llama checkpoint with a byte-level BPE tokenizer as a GGUF file, and a GGUF file's weights back in torch."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file

_PRE_TOKENIZER = "smollm"


def _heads(name: str, config: dict) -> int | None:
    """llama.cpp rotates neighbouring channels, and transformers the two halves of a head."""
    counts = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    return counts.get(name.split(".")[-2])


def _names(checkpoint: Path) -> tuple[dict, dict[str, torch.Tensor], dict[str, str]]:
    import gguf

    config = json.loads((checkpoint / "config.json").read_bytes())
    tensors = {name: it for file in checkpoint.glob("model*.safetensors") for name, it in load_file(file).items()}
    mapping = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    return config, tensors, {name: mapping.get_name(name, try_suffixes=(".weight",)) for name in tensors}


def write_gguf(checkpoint: Path, path: Path) -> None:
    import gguf

    config, tensors, names = _names(checkpoint)
    writer, tokenizer = gguf.GGUFWriter(path, "llama"), json.loads((checkpoint / "tokenizer.json").read_bytes())
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    vocabulary, special = tokenizer["model"]["vocab"], {token["content"] for token in tokenizer["added_tokens"]}
    pieces = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_PRE_TOKENIZER)
    writer.add_token_list(pieces)
    writer.add_token_types([gguf.TokenType.CONTROL if it in special else gguf.TokenType.NORMAL for it in pieces])
    writer.add_token_merges([it if isinstance(it, str) else " ".join(it) for it in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    for name, tensor in tensors.items():
        if heads := _heads(name, config):
            tensor = tensor.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names[name], tensor.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def read_weights(checkpoint: Path, path: Path) -> dict[str, torch.Tensor]:
    """Return the file's weights, dequantized, under the checkpoint's names."""
    import gguf

    config, _, names = _names(checkpoint)
    stored, weights = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}, {}
    for name, own in names.items():
        tensor = torch.tensor(gguf.dequantize(stored[own].data, stored[own].tensor_type))
        heads = _heads(name, config)
        weights[name] = tensor.unflatten(0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2) if heads else tensor
    return weights
