"""The zoo's models, and how each is scored."""

from dataclasses import dataclass

TOOLS = {
    "quantmill": "quantmill",
    "ort-static": "ONNX Runtime static",
    "ort-dynamic": "ONNX Runtime dynamic",
    "nncf": "NNCF",
    "aimet": "AIMET",
}


@dataclass(frozen=True)
class Model:
    title: str
    score: str | None = None  # "top-1", "Spearman" or "perplexity".
    transformer: bool = False  # NNCF must be told.
    padded_to: int | None = None
    compared: tuple[str, ...] = ()  # Inner tensors that stand in for outputs which cannot be compared.

    @property
    def is_main(self) -> bool:
        """The main models have a task score, and the time and memory to quantize them are measured."""
        return self.score is not None


MODELS = {
    "resnet18": Model("ResNet-18", "top-1"),
    "resnet50": Model("ResNet-50", "top-1"),
    "distilbert-sst2": Model("DistilBERT SST-2", "top-1", True, padded_to=56),
    "minilm": Model("MiniLM", "Spearman", True, padded_to=56),
    "vit-base": Model("ViT-B/16", "top-1", True),
    "distilgpt2": Model("distilgpt2", "perplexity", True),
    "mobilenetv3": Model("MobileNetV3", "top-1"),
    "rapidocr-classifier": Model("RapidOCR classifier"),
    "silero-vad": Model("Silero VAD"),
    "magika": Model("Magika"),
    "rapidocr-detector": Model("RapidOCR detector"),
    "rapidocr-recognizer": Model("RapidOCR recognizer"),
    # Its sound is random and varies in length, so it is compared at the three tensors before the noise comes in.
    "piper": Model("Piper voice", compared=("/dp/Mul_output_0", "/Transpose_2_output_0", "/Transpose_4_output_0")),
    "dinov2-small": Model("DINOv2 small", transformer=True),
    "detr": Model("DETR", transformer=True),
    "wav2vec2-base": Model("wav2vec2 base", transformer=True),
    "whisper-tiny-encoder": Model("Whisper tiny encoder", transformer=True),
}
# This one is only in the benchmarks of training.
ALL_MODELS = MODELS | {"yolox-nano": Model("YOLOX-nano", "mAP")}
