"""Everything that can be checked before the work starts."""

import contextlib
import copy
import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
import torch

from quantmill.chat.source import ChatSource
from quantmill.data import Samples, Split, first, first_inputs, open_data
from quantmill.data.masks import find_mask
from quantmill.data.published import Published
from quantmill.errors import InputError, first_line
from quantmill.graph import SourceModel, open_model
from quantmill.graph.io.fixed_shapes import with_fixed_shapes
from quantmill.graph.io.hub import configs_beside
from quantmill.graph.io.model_folder import ModelFolder, is_chat_model
from quantmill.memory import trim_heap
from quantmill.metrics import make_scorer
from quantmill.metrics.selection import find_task, make_judge, scoring_warnings
from quantmill.ort_session import Runner, blaming_samples, open_session, runner_of, session_options, shapes_of
from quantmill.pipeline.chat_inputs import open_chat_inputs
from quantmill.pipeline.folder_inputs import exported_folder, open_seq2seq, require_data
from quantmill.pipeline.input_files import stamp_inputs, stamps_of_labels
from quantmill.settings import Settings
from quantmill.settings.model_path import is_model_folder
from quantmill.stages.export import encodings_digest
from quantmill.stages.training import require_launchable, require_selectable
from quantmill.stages.verify.evidence import (
    Flaw,
    FloatOutputs,
    all_flaws,
    evidence_warnings,
    leakage_warnings,
    sample_flaws,
)
from quantmill.storage import Stamps, requiring_unchanged
from quantmill.usage.generation import Generator

_SAMPLES_TO_SCORE, _TEXTS_TO_SCORE = 32, 4
_SAMPLES_TO_TRY = 2  # Verification runs these in the exported file first, which must not take the blame for them.
_VALUES_TO_SCORE = 1 << 21  # Of inputs and outputs: a dozen photos, or the logits of one text.

_log = logging.getLogger("quantmill")


@dataclass(frozen=True)
class Inputs:
    source: SourceModel
    data: Split
    probe: dict[str, np.ndarray]  # One batch that ONNX Runtime is known to run.
    probe_results: list[Any]
    sample_flaws: list[Flaw]
    float_details: dict[str, Any]  # What a few samples showed of the float model. Verification supersedes it.
    logged: list[str]  # The warnings that were given before the work.
    stamps: Stamps  # Of the files, from before they were hashed.
    in_memory: list[str]  # Those of "model", "data" and "eval" that have no path.
    encodings: Path | None  # `export.encodings`, on this host.
    has_float_weights: bool  # False for a plan that is read from encodings: only the source has them.
    chat: ChatSource | None = None  # With it, `data` holds only the user's text, and nothing has been run yet.
    task: list[Any] | None = None  # Where one is known: what decides how it is scored.
    folder: ModelFolder | None = None  # The export that `output_dir` mirrors, if the model was given as a folder.

    @property
    def generates(self) -> bool:
        """Whether the model is an encoder and a decoder. `source` then stands for the whole."""
        return self.folder is not None and self.folder.generates

    @property
    def has_task(self) -> bool:
        return self.task is not None

    @property
    def encodings_digest(self) -> str | None:
        return None if self.encodings is None else encodings_digest(self.encodings)

    @property
    def probe_digest(self) -> str:
        digest = hashlib.sha256()
        for name, array in sorted(self.probe.items()):
            digest.update(repr((name, array.dtype.name, array.shape)).encode())
            digest.update(repr(array.tolist()).encode() if array.dtype == object else array.tobytes())
        return digest.hexdigest()


def open_inputs(
    settings: Settings,
    workspace: Path,
    model: Any = None,
    data: Any = None,
    eval: Any = None,
    written_to: Sequence[Path] = (),
    is_quiet: bool = False,
) -> Inputs:
    """`model`, `data` and `eval` are objects in memory, which stand in for the paths in `settings`.

    `is_quiet` is for samples that quantmill made itself, about which the user can do nothing.
    """
    stamps = stamp_inputs(settings, [workspace, *written_to])
    with requiring_unchanged(stamps):
        inputs = _open(settings, workspace, stamps, model, data, eval)
    for warning in () if is_quiet else inputs.logged:
        _log.warning("%s", warning)
    trim_heap()
    return inputs


def _open(settings: Settings, workspace: Path, stamps: Stamps, model: Any, data: Any, eval: Any) -> Inputs:
    in_memory = [name for name, value in dict(model=model, data=data, eval=eval).items() if value is not None]
    if model is None and is_chat_model(settings.model.path):
        chat, source, split = open_chat_inputs(settings, data, eval)
        # Otherwise, half of the text or more is the model's own, which is always held out.
        is_all_given = split.has_eval or settings.data.generated_share == 0
        flaws = list(sample_flaws(split, trains=False)) if is_all_given else []
        warnings, stamps = [*split.warnings, *evidence_warnings(flaws, {})], {**stamps, **source.stamps}
        return Inputs(source, split, {}, [], flaws, {}, warnings, stamps, in_memory, None, True, chat)
    source, folder, published = _open_model(settings, workspace, model, data)
    source = with_fixed_shapes(source, settings.model.shapes, workspace)
    split = open_data(
        settings.data,
        settings.eval,
        source.interface,
        settings.seed,
        source=data,
        eval_source=eval,
        published=published,
    )
    probe, results = dict[str, np.ndarray](), list[Any]()
    if folder is not None and folder.generates:
        split, run = split.one_at_a_time(), blaming_samples(Generator(folder))
    else:
        session = _open_source(source)
        split, probe, results = _probed(session, source, split)
        results = copy.deepcopy(results)  # A result keeps all of its session's memory alive.
        run, outputs = blaming_samples(runner_of(session)), (spec.name for spec in session.get_outputs())
        split = split.with_probe(probe | dict(zip(outputs, results, strict=True)))
        split = split.with_mask(find_mask(run, split.calibration))
    split = replace(split, warnings=(*split.warnings, *scoring_warnings(settings.eval, split.verify, source.interface)))
    affordable = _affordable_samples(run, first(split.verify, _SAMPLES_TO_TRY)) if probe else _TEXTS_TO_SCORE
    is_verified = settings.verify.method != "none" or settings.model.name
    details = _try_float_model(run, source, split, settings, affordable) if is_verified else {}
    trains = settings.train.method != "none"
    if trains:
        require_launchable(settings.train)
        require_selectable(settings.train, settings.eval, split.select, run)
    flaws = list(sample_flaws(split, trains=trains)) if is_verified else []
    if is_verified:
        split = replace(split, warnings=(*split.warnings, *leakage_warnings(split, trains=trains)))
    warnings = [*split.warnings, *evidence_warnings(all_flaws(flaws, details, source.path), details)]
    stamps, encodings = {**stamps_of_labels(split), **stamps, **source.stamps}, settings.export.encodings
    restored = None if encodings is None else Path(encodings)
    inputs = Inputs(source, split, probe, results, flaws, details, warnings, stamps, in_memory, restored, not restored)
    return replace(inputs, task=_task(settings, split), folder=folder)


def _open_model(
    settings: Settings, workspace: Path, model: Any, data: Any
) -> tuple[SourceModel, ModelFolder | None, Published]:
    trust, discovers = settings.model.trust, settings.data.discover
    if model is None and is_model_folder(settings.model.path):
        require_data(settings, data is not None)
        folder = exported_folder(str(settings.model.path), trust, workspace)
        if folder.generates:
            return open_seq2seq(folder, settings, workspace), folder, Published(folder.path, generates=True)
        source = open_model(folder.path / folder.graphs[0], workspace=workspace)
        return source, folder, Published(folder.path if discovers else None)
    example = first_inputs(settings.data, data, model.forward) if isinstance(model, torch.nn.Module) else None
    location: Any = settings.model.path if model is None else model
    source = open_model(location, trust=trust, workspace=workspace, example=example)
    return source, None, Published(configs_beside(source.path) if discovers and model is None else None)


def _task(settings: Settings, split: Split) -> list[Any] | None:
    evaluation, interface = settings.eval, split.select.interface
    if (task := find_task(evaluation, split.select, interface)) is None:
        return None
    return [
        task.name,
        evaluation.boxes,
        evaluation.output,
        make_scorer(evaluation, split.verify, interface) is not None,
    ]


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(name)
    if device.type != "cuda":
        return device
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0  # A GPU with too old a driver is counted.
    if (device.index or 0) >= count:
        raise InputError(f"device={name}, but torch finds {count} CUDA devices here. Use device=cpu or device=auto.")
    return device


def _open_source(source: SourceModel) -> ort.InferenceSession:
    options = session_options(optimize=False)
    options.add_session_config_entry("session.disable_prepacking", "1")
    try:
        return open_session(source.loaded_from, options)
    except Exception as error:
        raise InputError(
            f"ONNX Runtime {ort.__version__} cannot load {source.path}: {first_line(error)}. "
            "Export the model again, with ops and an opset that this runtime supports."
        ) from error


def _probed(
    session: ort.InferenceSession, source: SourceModel, split: Split
) -> tuple[Split, dict[str, np.ndarray], list[Any]]:
    """Return the split in batches that the model takes, one such batch, and the model's results for it."""
    batch = next(first(split.calibration, 2).batches())
    if batch.count == 2:
        with contextlib.suppress(Exception):  # The cause is sought below.
            return split, batch.inputs, session.run(None, batch.inputs)
    if not _runs_in_batches(session, split.calibration):
        split = split.one_at_a_time()
    probe = next(first(split.calibration, 2).batches()).inputs
    try:
        return split, probe, session.run(None, probe)
    except Exception as error:  # The runtime's exceptions share no narrower base.
        raise InputError(
            f"ONNX Runtime cannot run {source.path} on these samples ({shapes_of(probe)}): {first_line(error)}. "
            "Check that their shapes and values are what the model expects."
        ) from error


def _runs_in_batches(session: ort.InferenceSession, samples: Samples) -> bool:
    """Many exports declare a free batch axis, and have a batch of one built into a Reshape."""
    try:
        # One sample twice, as two of different shapes would not share a batch.
        session.run(None, next(samples.take([0, 0]).with_batch_size(2).batches()).inputs)
    except InputError:
        raise
    except Exception:
        return False
    return True


def _affordable_samples(run: Runner, samples: Samples) -> int:
    """Run the samples, and return how many of their size the early look takes. It is even, as some are pairs."""
    tensors = (item for batch in samples.batches() for item in (*batch.inputs.values(), *run(batch.inputs).values()))
    values_a_sample = max(sum(getattr(tensor, "size", 0) for tensor in tensors) // len(samples), 1)
    return max(_VALUES_TO_SCORE // values_a_sample // 2 * 2, _SAMPLES_TO_TRY)


def _try_float_model(
    run: Runner, source: SourceModel, split: Split, settings: Settings, affordable: int
) -> dict[str, Any]:
    """Return an early look at the details that verification gives on all samples."""
    is_verified = settings.verify.method != "none"
    samples = split.verify.some(_SAMPLES_TO_SCORE, settings.seed)
    scorer, outputs = make_judge(settings.eval, samples, source.interface), FloatOutputs()
    if is_verified:
        samples = first(samples, _SAMPLES_TO_TRY if scorer is None else affordable)
    for batch in samples.batches():
        outputs.add(results := run(batch.inputs), batch)
        if scorer is not None:
            scorer.update(results, batch)
    # A few outputs may well be equal, so that is left to verification where there is one.
    details = outputs.details | ({"constant_outputs": False} if is_verified else {})
    return details | {"chance_warning": None if scorer is None else scorer.chance_warning()}
