"""Everything that can be checked before the work on a chat model starts."""

from pathlib import Path
from typing import Any

from quantmill.backends import backend_of
from quantmill.chat.folder import GENAI_CONFIG
from quantmill.chat.formats import KERNEL_BITS
from quantmill.chat.source import ChatSource, open_chat
from quantmill.chat.text import TOKENS, open_text
from quantmill.data import Split
from quantmill.errors import InputError
from quantmill.graph import SourceModel
from quantmill.graph.io.hub import companions
from quantmill.output_ownership import require_own
from quantmill.settings import Settings

_BLOCK_SIZES = 16, 32, 64, 128


def open_chat_inputs(settings: Settings, data: Any, eval: Any) -> tuple[ChatSource, SourceModel, Split]:
    _require_supported(settings)
    chat = open_chat(str(settings.model.path), settings.model.trust)
    output_dir = Path(settings.output_dir)
    if output_dir.resolve() == chat.folder.resolve():
        raise InputError(f"The result would overwrite the float model {chat.folder}. Choose another output_dir.")
    graphs = [GENAI_CONFIG] if chat.export is None else chat.export.graphs
    require_own(output_dir, [*graphs, *(file.name for file in companions(chat.folder))])
    split = open_text(settings, chat, data, eval)
    return chat, SourceModel(chat.folder, TOKENS, chat.digest, chat.stamps), split


def _require_supported(settings: Settings) -> None:
    target, gate = settings.target, settings.gate
    if not backend_of(target).runs_chat_models or target.weights.block_size not in _BLOCK_SIZES:
        raise InputError(
            "A chat model is written for ONNX Runtime's kernels, in blocks of 16, 32, 64 or 128. Use "
            "target=onnxruntime, and one of those as target.weights.block_size."
        )
    for text in {settings.precision, *(override.precision for override in settings.overrides)} - {"float"}:
        precision = target.precision(text)
        if (
            precision.weight_bits not in KERNEL_BITS
            or precision.is_float8
            or precision.activation_bits not in (None, 8)
        ):
            raise InputError(f"A chat model has no kernel for the precision {text}. Use w2, w4 or w8.")
    if gate.min_sqnr_db is not None:
        raise InputError(
            "A chat model is judged by its KL, and has no SQNR. State gate.max_kl in place of gate.min_sqnr_db."
        )
    if settings.search.method == "auto" and gate.stated() and gate.max_kl is None and gate.max_size_mb is None:
        raise InputError("For a chat model, search=auto meets gate.max_kl or gate.max_size_mb. State one of them.")
    refused = {
        f"train={settings.train.method}": settings.train.method != "none",
        f"refine={settings.refine.method}": settings.refine.method not in ("auto", "none"),
        f"calibration={settings.calibration.method}": settings.calibration.method != "auto",
        f"eval.score={settings.eval.score}": settings.eval.score not in ("auto", "perplexity"),
        "export.encodings": settings.export.encodings is not None,
        "export.opset": settings.export.opset is not None,
        "export.float_type=float16": settings.export.float_type == "float16",
        "model.shapes": bool(settings.model.shapes),
        "data.fill": bool(settings.data.fill),
    }
    if stated := [name for name, is_stated in refused.items() if is_stated]:
        raise InputError(f"{stated[0]} is not available for a chat model. Leave it out.")
