"""A Llama checkpoint with random weights, as transformers saves one. It is tiny unless its config is changed."""

import json

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

WIDTH, HIDDEN, HEADS, KV_HEADS, VOCABULARY, CONTEXT = 64, 128, 4, 2, 272, 128
TEMPLATE = (
    "{% for message in messages %}{{ '<|start|>' + message['role'] + '\n' + message['content'] + '<|end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|start|>assistant\n' }}{% endif %}"
)


def write_tokenizer(folder):
    """Two special tokens, and one for each byte."""
    pieces = ["<|start|>", "<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    pieces += [f"<unused{number}>" for number in range(VOCABULARY - len(pieces))]
    tokenizer = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(pieces[:2])
    tokenizer.save(str(folder / "tokenizer.json"))
    special = dict(bos_token="<|start|>", eos_token="<|end|>", pad_token="<|end|>", unk_token="<|end|>")
    config = dict(tokenizer_class="GPT2Tokenizer", chat_template=TEMPLATE, **special)
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def write_config(folder, **changes):
    config = dict(architectures=["LlamaForCausalLM"], model_type="llama", hidden_act="silu", rms_norm_eps=1e-5)
    config |= dict(hidden_size=WIDTH, intermediate_size=HIDDEN, num_attention_heads=HEADS, num_key_value_heads=KV_HEADS)
    config |= dict(num_hidden_layers=2, vocab_size=VOCABULARY, max_position_embeddings=CONTEXT, dtype="bfloat16")
    config |= dict(tie_word_embeddings=True, bos_token_id=0, eos_token_id=1, pad_token_id=1) | changes
    (folder / "config.json").write_text(json.dumps(config))
    return config


def write_checkpoint(folder, **changes):
    """A Llama with random weights. Its norms have a few large gains, as trained models do."""
    folder.mkdir(parents=True)
    config, random = write_config(folder, **changes), torch.Generator().manual_seed(0)
    write_tokenizer(folder)
    width, hidden = config["hidden_size"], config["intermediate_size"]
    shared = width // config["num_attention_heads"] * config["num_key_value_heads"]

    def matrix(outputs, inputs, gain=1.0):
        return (torch.randn(outputs, inputs, generator=random) * gain / inputs**0.5).bfloat16()

    def gains():
        return (0.5 * torch.randn(width, generator=random)).exp().bfloat16()

    tensors = {"model.embed_tokens.weight": matrix(config["vocab_size"], width, 1.5), "model.norm.weight": gains()}
    if not config["tie_word_embeddings"]:
        tensors["lm_head.weight"] = matrix(config["vocab_size"], width, 1.5)
    for block in (f"model.layers.{number}" for number in range(config["num_hidden_layers"])):
        shapes = {"self_attn.q": (width, width), "self_attn.k": (shared, width), "self_attn.v": (shared, width)}
        shapes |= {"self_attn.o": (width, width), "mlp.gate": (hidden, width), "mlp.up": (hidden, width)}
        shapes |= {"mlp.down": (width, hidden)}
        tensors |= {f"{block}.{name}_proj.weight": matrix(*shape, 0.7) for name, shape in shapes.items()}
        tensors |= {f"{block}.{name}_layernorm.weight": gains() for name in ("input", "post_attention")}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
