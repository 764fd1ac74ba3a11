"""Exports a checkpoint with transformers' ONNX exporter, under Optimum's names for files and tensors.

`checkpoint.py` runs it as `python -m ... CHECKPOINT FOLDER [--trust]`.
"""

import inspect
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.cache_utils import DynamicCache, EncoderDecoderCache
from transformers.exporters import ExportedModel, OnnxConfig, OnnxExporter
from transformers.exporters.utils import get_leaf_tensors
from transformers.modeling_outputs import BaseModelOutput

from quantmill.graph.io.hub import read_config
from quantmill.graph.io.merged_decoder import merge_decoders
from quantmill.graph.io.model_folder import CACHED_STEP, ENCODER, FIRST_STEP, MERGED, ModelFolder
from quantmill.graph.io.timm_resnets import with_own_resnet
from quantmill.graph.io.writer import save_onnx
from quantmill.ort_session import open_runner

Inputs = dict[str, Any]

_MAX_ERROR = 1e-2  # Of an output's norm. A shape that was built in gives far more, and float32 far less.


class Head(torch.nn.Module):
    """Gives a model's answers, and its hidden states only if it has no others."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, **inputs: Any) -> Any:
        output = self.model(**inputs)
        tensors = {name: value for name, value in output.items() if torch.is_tensor(value)}
        answers = {name: value for name, value in tensors.items() if "logits" in name or name.startswith("pred_")}
        return type(output)(**(answers or tensors))


class Decoder(torch.nn.Module):
    """The first step takes the encoder's output. Later ones take its keys and values from the cache."""

    def __init__(self, model: Any, width: int) -> None:
        super().__init__()
        self.model, self._width = model, width

    def forward(
        self,
        input_ids: Any,
        encoder_hidden_states: Any = None,
        encoder_attention_mask: Any = None,
        past_key_values: Any = None,
    ) -> dict[str, Any]:
        cache, sides = None, ["decoder", "encoder"]
        if past_key_values:
            layers = list(past_key_values.values())
            cache = EncoderDecoderCache(*(DynamicCache([tuple(at[side].values()) for at in layers]) for side in sides))
            keys = layers[0][sides.pop()]["key"]
            encoder_hidden_states = keys.new_zeros(keys.shape[0], keys.shape[2], self._width)  # Only its shape is read.
        mask = {} if encoder_attention_mask is None else {"attention_mask": encoder_attention_mask}
        encoded = BaseModelOutput(encoder_hidden_states)
        output = self.model(
            decoder_input_ids=input_ids, encoder_outputs=encoded, past_key_values=cache, use_cache=True, **mask
        )
        caches = output.past_key_values.self_attention_cache, output.past_key_values.cross_attention_cache
        present = {
            str(at): {
                side: {"key": layer.keys, "value": layer.values} for side, layer in zip(sides, pair, strict=False)
            }
            for at, pair in enumerate(zip(*(each.layers for each in caches), strict=True))
        }
        return {"logits": output.logits, "present": present}


def main(checkpoint: Path, folder: Path, trust: bool) -> None:
    torch.manual_seed(0)
    source = ModelFolder(checkpoint, ())
    model = _load(source, trust)
    # Each graph is traced on the first inputs, and checked on the second, which have other sizes.
    examples = [_example(model, rows) for rows in (2, 1)]
    if not source.generates:
        ExportedModel({"model": _exported(Head(model), examples)}, "onnx").save_pretrained(folder)
        return
    encoder = Head(model.get_encoder())
    hidden = [encoder(**inputs).last_hidden_state for inputs in examples]
    masks = [
        {"encoder_attention_mask": item["attention_mask"]} if "attention_mask" in item else {} for item in examples
    ]
    decoder = Decoder(model, hidden[0].shape[-1])
    firsts = [
        {"input_ids": _tokens(len(h), 5 - len(h)), "encoder_hidden_states": h, **m}
        for h, m in zip(hidden, masks, strict=True)
    ]
    steps = [
        {"input_ids": _tokens(len(first["input_ids"]), 1), **mask, "past_key_values": decoder(**first)["present"]}
        for first, mask in zip(firsts, masks, strict=True)
    ]
    parts = {ENCODER: (encoder, examples), FIRST_STEP: (decoder, firsts), CACHED_STEP: (decoder, steps)}
    graphs = {name: _exported(*part) for name, part in parts.items()}
    merged = graphs[FIRST_STEP]
    merged.program = merge_decoders(merged.program, graphs[CACHED_STEP].program)
    ExportedModel({Path(ENCODER).stem: graphs[ENCODER], Path(MERGED).stem: merged}, "onnx").save_pretrained(folder)


def _load(source: ModelFolder, trust: bool) -> Any:
    options: dict[str, Any] = dict(dtype=torch.float32, use_safetensors=True, trust_remote_code=trust)
    config = read_config(source.path / "config.json")
    own = (name for name, code in config.get("auto_map", {}).items() if str(code).endswith(f".{source.architecture}"))
    name = "AutoModelForImageClassification" if "pretrained_cfg" in config else next(own, source.architecture)
    kind: Any = getattr(transformers, name, transformers.AutoModel)
    options["config"] = transformers.AutoConfig.from_pretrained(source.path, trust_remote_code=trust)
    options |= dict(attn_implementation="eager", output_loading_info=True)
    if weights := with_own_resnet(options["config"], source.path):
        model, report = kind.from_pretrained(None, state_dict=weights, **options)
    else:
        model, report = kind.from_pretrained(source.path, **options)
    # The others are used only in training.
    if missing := sorted(key for key in report["missing_keys"] if not key.endswith(("_embed", "_token", "_tracked"))):
        raise ValueError(f"the checkpoint lacks weights of {type(model).__name__}, such as {missing[0]}")
    return model.eval()


def _example(model: Any, rows: int) -> Inputs:
    config, name = getattr(model.config, "encoder", model.config), model.main_input_name
    if name == "input_ids":
        ids = _tokens(rows, 13 - 2 * rows)
        if isinstance(end := getattr(config, "eos_token_id", None), int):
            ids[:, -1] = end  # BART's classifier reads the state at this token.
        has_types = (
            getattr(config, "type_vocab_size", 0) > 1
            and "token_type_ids" in inspect.signature(model.forward).parameters
        )
        return {name: ids, "attention_mask": torch.ones_like(ids)} | ({"token_type_ids": ids * 0} if has_types else {})
    if name == "pixel_values":
        side = (
            getattr(config, "image_size", None) or getattr(config, "pretrained_cfg", {}).get("input_size", [None])[-1]
        )
        sides = (256 + 32 * rows, 384 - 32 * rows) if side is None else np.broadcast_to(side, 2).tolist()
        return {name: torch.randn(rows, getattr(config, "num_channels", 3), *sides)}
    if name == "input_values" and not hasattr(config, "num_mel_bins"):
        return {name: torch.randn(rows, 24000 - 4000 * rows)}
    if name == "input_features" and hasattr(config, "max_source_positions") and hasattr(config, "num_mel_bins"):
        return {name: torch.randn(rows, config.num_mel_bins, 2 * config.max_source_positions)}
    raise ValueError(f"quantmill cannot make an example of its input {name}")


def _tokens(rows: int, length: int) -> torch.Tensor:
    return torch.randint(4, 16, (rows, length))


def _exported(module: Any, examples: list[Inputs]) -> Any:
    traced, other = examples
    expected = get_leaf_tensors(module.eval()(**other))
    component = OnnxExporter().export(module, dict(traced), OnnxConfig(dynamic=True)).components["model"]
    with tempfile.TemporaryDirectory() as temporary:
        save_onnx(component.program, file := Path(temporary, "model.onnx"))
        feed = {name: tensor.numpy() for name, tensor in get_leaf_tensors(other).items()}
        found = open_runner(file)({value.name: feed[value.name] for value in component.program.graph.inputs})
    for name, tensor in expected.items():
        if not np.linalg.norm(found[name] - tensor.numpy()) <= _MAX_ERROR * float(tensor.norm()) + 1e-6:
            raise ValueError(f"the exported graph gives other values of {name} than the checkpoint")
    return component


if __name__ == "__main__":
    try:
        with torch.no_grad():
            main(Path(sys.argv[1]), Path(sys.argv[2]), "--trust" in sys.argv[3:])
    except Exception as error:
        print(f"failed: {error}")
        raise
