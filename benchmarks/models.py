"""The zoo's models: how each is scored, and what the main six must reach."""

from dataclasses import dataclass

POOR_SQNR_DB = 20
TOOLS = {
    "quantmill": "quantmill",
    "ort-static": "ONNX Runtime static",
    "ort-dynamic": "ONNX Runtime dynamic",
    "nncf": "NNCF",
    "aimet": "AIMET",
}


@dataclass(frozen=True)
class Goal:
    value: float  # The least SQNR, or the highest perplexity where that is the score.
    pace: str  # The peer whose speed must be matched.


@dataclass(frozen=True)
class Model:
    title: str
    score: str | None = None  # "top-1", "Spearman" or "perplexity".
    transformer: bool = False  # NNCF must be told.
    goal: Goal | None = None
    padded_to: int | None = None
    judged: tuple[str, ...] = ()  # Inner tensors that stand in for outputs which cannot be compared.
    remark: str = ""

    @property
    def timed(self) -> bool:
        return self.goal is not None


MODELS = {
    "resnet18": Model("ResNet-18", "top-1", goal=Goal(33, "ort-static")),
    "resnet50": Model("ResNet-50", "top-1", goal=Goal(31, "ort-static")),
    "distilbert-sst2": Model("DistilBERT SST-2", "top-1", True, Goal(30, "ort-dynamic"), padded_to=56),
    "minilm": Model("MiniLM", "Spearman", True, Goal(25, "ort-dynamic"), padded_to=56),
    "vit-base": Model("ViT-B/16", "top-1", True, Goal(24, "ort-dynamic")),
    "distilgpt2": Model("distilgpt2", "perplexity", True, Goal(81, "ort-dynamic")),
    "rapidocr-classifier": Model("RapidOCR classifier"),
    "silero-vad": Model("Silero VAD"),
    "magika": Model("Magika"),
    "rapidocr-detector": Model("RapidOCR detector"),
    "rapidocr-recognizer": Model("RapidOCR recognizer"),
    "piper": Model(
        "Piper voice",
        judged=("/dp/Mul_output_0", "/Transpose_2_output_0", "/Transpose_4_output_0"),
        remark="The sound is random and its length varies, so every file is judged at the three tensors before the "
        "noise comes in. The error of the decoder after them is not measured, and the files "
        "are timed on sounds of slightly different lengths.",
    ),
    "dinov2-small": Model("DINOv2 small", transformer=True),
    "detr": Model("DETR", transformer=True),
    "wav2vec2-base": Model("wav2vec2 base", transformer=True),
    "whisper-tiny-encoder": Model("Whisper tiny encoder", transformer=True),
}
