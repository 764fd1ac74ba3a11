"""Image models from Hugging Face, on ImageNet photos."""

import shutil
from functools import partial
from pathlib import Path

import torch
from entry import Entry, Settings


def photos(entry: Entry, part: str, count: int, *, labelled: bool) -> Path:
    source, folder = entry.data / "imagenet" / part, entry.fresh_folder(part)
    header, *rows = (source / "labels.csv").read_text(encoding="utf-8").splitlines()[: count + 1]
    for row in rows:
        name = row.split(",")[0]
        shutil.copyfile(source / name, folder / name)
    if labelled:
        (folder / "labels.csv").write_text("\n".join([header, *rows, ""]), encoding="utf-8")
    return folder


def photo_settings(entry: Entry, fit: int, judge: int, *, labelled: bool) -> Settings:
    """The photos are already scaled, so they only need the centre crop."""
    return {
        "data.path": photos(entry, "calib", fit, labelled=labelled),
        "eval.path": photos(entry, "val", judge, labelled=labelled),
        "data.resize": "none",
    }


def timm_classifier(entry: Entry, name: str, fit: int, judge: int) -> Settings:
    """These go through the TorchScript exporter, which wrote most of the ONNX files in use."""
    import timm

    if not entry.model.exists():
        torch.onnx.export(
            timm.create_model(name, pretrained=True).eval(),
            (torch.zeros(2, 3, 224, 224),),
            entry.model,
            input_names=["pixels"],
            output_names=["logits"],
            dynamic_axes={"pixels": {0: "batch"}, "logits": {0: "batch"}},
            opset_version=17,
            dynamo=False,
        )
    return photo_settings(entry, fit, judge, labelled=True)


def vit(entry: Entry) -> Settings:
    from transformers import AutoModelForImageClassification

    load = partial(AutoModelForImageClassification.from_pretrained, "google/vit-base-patch16-224")
    entry.export(load, {"pixel_values": torch.zeros(2, 3, 224, 224)}, ["logits"])
    return photo_settings(entry, 176, 200, labelled=True) | {"data.mean": 0.5, "data.std": 0.5}


def dinov2(entry: Entry) -> Settings:
    from transformers import AutoModel

    load = partial(AutoModel.from_pretrained, "facebook/dinov2-small")
    entry.export(load, {"pixel_values": torch.zeros(2, 3, 224, 224)}, ["last_hidden_state", "pooler_output"])
    return photo_settings(entry, 64, 32, labelled=False)


def detr(entry: Entry) -> Settings:
    """At the photos' own size, far below the 800 pixels that DETR was trained on."""
    from transformers import AutoModelForObjectDetection

    load = partial(AutoModelForObjectDetection.from_pretrained, "facebook/detr-resnet-50")
    entry.export(load, {"pixel_values": torch.zeros(2, 3, 224, 224)}, ["logits", "pred_boxes"])
    return photo_settings(entry, 64, 32, labelled=False)


MODELS = {
    "resnet18": partial(timm_classifier, name="resnet18.a1_in1k", fit=176, judge=500),
    "resnet50": partial(timm_classifier, name="resnet50.a1_in1k", fit=176, judge=500),
    "mobilenetv3": partial(timm_classifier, name="mobilenetv3_large_100.ra_in1k", fit=176, judge=500),
    "vit-base": vit,
    "dinov2-small": dinov2,
    "detr": detr,
}
