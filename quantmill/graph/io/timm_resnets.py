"""Loads the ResNet of a DETR as transformers' own, so that its export needs neither timm nor torchvision."""

import re
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

_DEPTHS = {"resnet18": [2, 2, 2, 2], "resnet34": [3, 4, 6, 3], "resnet50": [3, 4, 6, 3], "resnet101": [3, 4, 23, 3]}
_NAME = re.compile(
    r"(?P<backbone>.*backbone.*\.model\.)(layer(?P<stage>\d)\.(?P<block>\d+)\.)?(?P<part>conv|bn|downsample\.)(?P<at>\d)"
)


def with_own_resnet(config: Any, checkpoint: Path) -> dict[str, Any] | None:
    """Change `config`, and return the weights under their new names. None if it has no such backbone."""
    from transformers import ResNetConfig

    old = getattr(config, "backbone_config", None)
    name = getattr(old, "backbone", None) if getattr(old, "model_type", None) == "timm_backbone" else None
    if old is None or name not in _DEPTHS or getattr(config, "dilation", False) or getattr(old, "output_stride", None):
        return None
    is_basic = name in ("resnet18", "resnet34")
    sizes = dict(hidden_sizes=[64, 128, 256, 512], layer_type="basic") if is_basic else {}
    config.backbone_config = ResNetConfig.from_dict({"depths": _DEPTHS[name], "out_indices": old.out_indices, **sizes})
    weights = (item for file in sorted(checkpoint.glob("model*.safetensors")) for item in load_file(file).items())
    return {_NAME.sub(_renamed, key): tensor for key, tensor in weights}


def _renamed(found: re.Match[str]) -> str:
    is_shortcut = found["part"] == "downsample."
    kind = "convolution" if found["part"] == "conv" or (is_shortcut and found["at"] == "0") else "normalization"
    if found["stage"] is None:
        return f"{found['backbone']}embedder.embedder.{kind}"
    place = "shortcut" if is_shortcut else f"layer.{int(found['at']) - 1}"
    return f"{found['backbone']}encoder.stages.{int(found['stage']) - 1}.layers.{found['block']}.{place}.{kind}"
