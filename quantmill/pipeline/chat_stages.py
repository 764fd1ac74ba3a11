"""The stages of a chat model, which take the place of `STAGES`. Their artifacts are folders."""

import logging
import math
import shutil
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from quantmill.chat import verification
from quantmill.chat.allocation import allocate, free_layers
from quantmill.chat.builder import build_float
from quantmill.chat.encodings import describe, graph_files, write_encodings
from quantmill.chat.float_model import FloatModel
from quantmill.chat.folder import ExportFolder
from quantmill.chat.formats import choose_formats
from quantmill.chat.own_text import write_own_text
from quantmill.chat.packed import PackedWeights
from quantmill.chat.sensitivity import kl_by_matrix
from quantmill.chat.sequential import quantize_layers
from quantmill.chat.source import ChatSource
from quantmill.chat.text import OwnText, batches_of, window_length
from quantmill.chat.writer import write_folder
from quantmill.data import Samples
from quantmill.data.source import counted
from quantmill.findings import Findings, some_of
from quantmill.pipeline.stage import Context, Decisions, Stage, StageResult, declared_in, verifies
from quantmill.pipeline.state import RunState, run_stages
from quantmill.settings import Settings
from quantmill.settings.run import POOR_KL

CHAT_STAGES: dict[str, Stage] = {}

_MEGABYTE = 1e6
_FORMATS = ("target", "precision", "overrides")
_KL_MARGIN = 0.8  # The simulation lacks the kernels' 8-bit inputs, and other text gives another KL.
_FALLBACK_GROWTH = 0.25
_SIZE_MARGIN = 1.002
_LOGITS_AT_ONCE = 512  # Tokens.

_log = logging.getLogger("quantmill")
_stage = partial(declared_in, CHAT_STAGES)


def reference_of(state: RunState) -> tuple[ExportFolder, list[np.ndarray]]:
    """Return the float model and the windows that the run verifies on."""
    if "text" not in state.artifacts:
        state = run_stages([build, sample], state)
    return ExportFolder.at(state.load("decoder")), _windows(state.inputs.data.verify, state.load("text"), "verify")


def _fills_a_size(settings: Settings) -> bool:
    """The search then needs no quantized model to start from."""
    return settings.search.method == "auto" and settings.gate.max_size_mb is not None and settings.gate.max_kl is None


def _mixes(settings: Settings, decisions: Decisions) -> bool:
    may_fall_back = settings.search.floor_db is not None and settings.refine.method != "none"
    has_4_bits = settings.target.precision(settings.precision).weight_bits >= 4
    return settings.search.method == "auto" or (may_fall_back and has_4_bits and (decisions.kl or 0) > POOR_KL)


@_stage("load", settings=("model.trust",), inputs=("source.digest",))
def build(run: Context) -> StageResult:
    """The float32 graph, from ONNX Runtime GenAI's builder or from the given export."""
    built = build_float(_source(run), run.settings.model.trust, run.folder)
    return StageResult(", ".join(built.graphs), decoder=run.folder)


@_stage(
    "calibrate",
    settings=("seed", "data.samples", "data.max_length", "data.generated_share", "refine.method"),
    samples=("calibration",),
    inputs=("data.has_eval",),
    in_runtime=True,
)
def sample(run: Context, decoder: Path) -> StageResult:
    """The text that the model writes for itself."""
    choose_formats((model := FloatModel(decoder)).layers, run.settings)  # Refuses a bad override before the work.
    counts, length = OwnText.counts(run.settings, run.inputs.data), window_length(run.settings, _source(run))
    windows = write_own_text(model, sum(counts), length, run.settings.seed)
    OwnText(*np.split(windows, np.cumsum(counts)[:-1])).save(run.folder)
    origins = {"of the given text": len(run.inputs.data.calibration), "that the model wrote": counts[0]}
    used = " and ".join(f"{counted(count, 'window')} {origin}" for origin, count in origins.items() if count)
    note = f"Calibrated on {used}, of up to {length} tokens."
    findings = Findings(notes=[note] * (run.settings.refine.method != "none"))
    return StageResult(f"{sum(counts)} windows of {length} tokens", text=run.folder, findings=findings)


_QUANTIZING = dict(settings=(*_FORMATS, "refine.method"), samples=("calibration", "select"), on_device=True)


@_stage("refine", when=lambda settings, decisions: not _fills_a_size(settings), **_QUANTIZING)
def quantize(run: Context, decoder: Path, text: Path) -> StageResult:
    """The weights in blocks, and their simulated KL on held-out text."""
    model, own, data = FloatModel(decoder), OwnText.load(text), run.inputs.data
    formats, saved = choose_formats(model.layers, run.settings), run.checkpoints() or run.folder
    weights, is_fitted = PackedWeights(saved), run.settings.refine.method != "none"
    if done := sum(key in weights for key in formats):
        _log.info("Resuming from the checkpoint, with %d of %d matrices done", done, len(formats))
    batches = batches_of(data.calibration, own.calibration) if is_fitted else []
    held_out = batches_of(data.select, own.select, _LOGITS_AT_ONCE)
    kl = quantize_layers(model.segments(run.device), model.layers, formats, batches, held_out, weights)
    if saved != run.folder:
        for file in weights.files():
            shutil.copyfile(file, run.folder / file.name)
    summary = f"{len(formats)} matrices, simulated KL {kl:.3g}"
    return StageResult(summary, weights=run.folder, findings=Findings({"simulated_kl": kl}), decisions=Decisions(kl=kl))


@_stage(
    "search",
    settings=(*_FORMATS, "search.method", "gate.max_kl", "gate.max_size_mb"),
    samples=("select",),
    decisions=("kl",),
    on_device=True,
    when=_mixes,
)
def mix(run: Context, decoder: Path, text: Path) -> StageResult:
    """The overrides that meet the gates, or those of the default fallback."""
    model, settings, kl = FloatModel(decoder), run.settings, run.decisions.kl
    formats, gate, searches = choose_formats(model.layers, settings), settings.gate, settings.search.method == "auto"
    wanted = gate.max_kl if searches and gate.max_kl is not None else POOR_KL
    share, overrides, warnings = 0.0 if kl is None else _KL_MARGIN * wanted / max(kl, 1e-12), [], []
    if share < 1:
        with tempfile.TemporaryDirectory(dir=run.folder) as temporary:
            size = _bytes_of(model.rounded_to_nearest(formats, Path(temporary))) * _SIZE_MARGIN
        limit = math.inf if gate.max_size_mb is None else gate.max_size_mb * _MEGABYTE
        if size > limit:
            warnings.append(
                f"At precision={settings.precision} the model takes {size / _MEGABYTE:.4g} MB, and the search only "
                "raises layers. Start from a lower precision, or allow more in gate.max_size_mb."
            )
        room = min(limit - size - model.scaling_bytes, math.inf if searches else _FALLBACK_GROWTH * size)
        free, windows = free_layers(model.layers, formats, settings), _windows(run.inputs.data.select, text, "select")
        own = {layer.matrix.key: formats[layer.matrix.key] for layer in free}
        by_matrix = kl_by_matrix(model.segments(run.device), own, [ids[None] for ids in windows])
        overrides = allocate(free, by_matrix, settings, room, share)
    cause = "The search raised" if searches else f"As the simulated KL was {kl:.3g}, the default fallback raised"
    raised = counted(len(overrides), "layer")
    findings = Findings({"changed_layers": float(len(overrides))}, warnings, [f"{cause} {raised}."])
    return StageResult(f"{raised} raised", findings=findings, decisions=Decisions(overrides=overrides))


@_stage(
    "refine",
    when=lambda settings, decisions: (
        decisions.overrides is not None and (bool(decisions.overrides) or decisions.kl is None)
    ),
    **_QUANTIZING,
)
def requantize(run: Context, decoder: Path, text: Path) -> StageResult:
    """As `quantize`, with those overrides: each layer corrects the errors that those before it now make."""
    return replace(quantize.function(run, decoder, text), decisions=Decisions())


@_stage("export", settings=_FORMATS, inputs=("source.digest",))
def write(run: Context, decoder: Path, weights: Path) -> StageResult:
    """The graphs with MatMulNBits, the tokenizer, the configs and `encodings.json`; and the sizes."""
    model, float_size = FloatModel(decoder), _source(run).size
    written = write_folder(model.folder, PackedWeights(weights), run.folder)
    layers, size = describe(model.layers, choose_formats(model.layers, run.settings)), _bytes_of(written)
    write_encodings(written, layers, run.settings.target.name)
    metrics = {"float_size_mb": float_size / _MEGABYTE, "size_mb": size / _MEGABYTE, "size_ratio": float_size / size}
    in_float = [layer["name"] for layer in layers if layer["bits"] is None]
    note = f"In float, by an override or as their inputs are no multiple of 16: {some_of(in_float)}."
    findings = Findings(metrics, notes=[note] * bool(in_float), details={"chat_layers": layers})
    return StageResult(f"{metrics['size_mb']:,.3f} MB", exported=run.folder, findings=findings)


@_stage("verify", samples=("verify",), in_runtime=True, when=verifies)
def evaluate(run: Context, decoder: Path, text: Path, exported: Path) -> StageResult:
    """The KL and the perplexity over prompts and decoding steps, and both models' answers."""
    folders = ExportFolder.at(decoder), ExportFolder.at(exported)
    compared = verification.compare(*folders, _windows(run.inputs.data.verify, text, "verify"))
    answers = verification.answer_prompts(*folders, _source(run).context_length)
    return StageResult(f"KL {compared.metrics['kl']:.3g}", findings=Findings.merged(compared, answers))


@_stage("verify", settings=("verify.threads",), samples=("verify",), in_runtime=True, is_timed=True, when=verifies)
def speed(run: Context, decoder: Path, text: Path, exported: Path) -> StageResult:
    """Tokens a second in prefill and in decoding, beside the float model's."""
    folders, threads = (ExportFolder.at(decoder), ExportFolder.at(exported)), run.settings.verify.threads
    prompt = _windows(run.inputs.data.verify, text, "verify")[0]
    findings = verification.measure_speed(*folders, prompt, _source(run).context_length, threads)
    return StageResult(f"{threads} thread{'s' * (threads > 1)}", findings=findings)


def _source(run: Context) -> ChatSource:
    assert run.inputs.chat is not None
    return run.inputs.chat


def _windows(given: Samples, text: Path, part: str) -> list[np.ndarray]:
    return [ids for batch in batches_of(given, getattr(OwnText.load(text), part)) for ids in batch]


def _bytes_of(folder: ExportFolder) -> int:
    return sum(file.stat().st_size for file in graph_files(folder))
