"""The stages of an encoder and a decoder as a whole. Between the first two, each graph goes through `STAGES`."""

from functools import partial
from pathlib import Path

from quantmill.backends import backend_of
from quantmill.data import Samples
from quantmill.findings import Findings
from quantmill.graph.io.model_folder import CACHED_STEP, ENCODER, FIRST_STEP, ModelFolder
from quantmill.metrics import Scorer
from quantmill.metrics.comparison import disagreement, score_drop
from quantmill.metrics.selection import find_task, make_judge
from quantmill.pipeline.stage import Context, Decisions, Stage, StageResult, declared_in, verifies
from quantmill.seq2seq import trace as tracing
from quantmill.seq2seq import verification
from quantmill.seq2seq.writer import served_bytes, write_folder
from quantmill.settings import Settings
from quantmill.stages.search.held_out import unseen
from quantmill.stages.verify.task_figures import score_findings

SEQ2SEQ_STAGES: dict[str, Stage] = {}
EXPORTS = {ENCODER: "encoder", FIRST_STEP: "first_step", CACHED_STEP: "cached_step"}  # The artifact of each graph.

_MEGABYTE = 1e6
_SAMPLES_TO_JUDGE, _SAMPLES_TO_SEARCH = 32, 128
_SCORING = ("target", "eval", "-eval.path", "-eval.labels")

_stage = partial(declared_in, SEQ2SEQ_STAGES)


def _may_raise(settings: Settings, decisions: Decisions) -> bool:
    return settings.search.method == "auto" or settings.allows_fallback


@_stage("calibrate", settings=("seed",), samples=("calibration", "select"), inputs=("source.digest",), in_runtime=True)
def trace(run: Context) -> StageResult:
    """Each graph's samples, from the float model's generation. A merged decoder is split into its two graphs."""
    tokens = tracing.trace(_source(run), run.inputs.data, run.settings.seed, run.folder)
    return StageResult(f"{tokens:,} tokens for {len(run.inputs.data.calibration)} samples", traced=run.folder)


@_stage("export", settings=("target.name",), inputs=("source.digest",))
def assemble(run: Context, encoder: Path, first_step: Path, cached_step: Path) -> StageResult:
    """A folder with the source's files, in which a merged decoder stores each weight once; and the sizes."""
    exports = {ENCODER: encoder, FIRST_STEP: first_step} | (
        {CACHED_STEP: cached_step} if cached_step != first_step else {}
    )
    written = write_folder(_source(run), exports, run.settings.target.name, run.folder)
    before, after = served_bytes(_source(run)), served_bytes(written)
    metrics = {"float_size_mb": before / _MEGABYTE, "size_mb": after / _MEGABYTE, "size_ratio": before / after}
    return StageResult(f"{metrics['size_mb']:,.3f} MB", exported=run.folder, findings=Findings(metrics))


@_stage(
    "search",
    settings=(*_SCORING, "search.method"),
    samples=("select", "fit"),
    inputs=("source.digest", "data.verify.score_digest"),
    in_runtime=True,
    when=_may_raise,
)
def judge(run: Context, exported: Path) -> StageResult:
    """What the files lose on held-out samples of `data.path`, which decides whether more of their layers are raised."""
    evaluation, searches = run.settings.eval, run.settings.search.method == "auto"
    samples = unseen(run.inputs.data, _SAMPLES_TO_SEARCH if searches else _SAMPLES_TO_JUDGE)
    make = make_judge if evaluation.has_own_score and searches else find_task
    scorers = [scorer for _ in range(2) if (scorer := make(evaluation, samples, samples.interface))]
    findings = _compare(run, exported, samples, scorers)
    losses = {"sqnr_db": findings.metrics["sqnr_db"]}
    for name, measure in (("drop", score_drop), ("disagreement", disagreement)) if scorers else ():
        if (drop := measure(*scorers)) is not None:
            losses |= {name: drop.points, f"{name}_error": drop.standard_error}
    summary = ", ".join(f"{name} {losses[name]:.1f}" for name in ("drop", "disagreement", "sqnr_db") if name in losses)
    return StageResult(summary, decisions=Decisions(losses=losses))


@_stage("verify", settings=_SCORING, samples=("verify",), inputs=("source.digest",), in_runtime=True, when=verifies)
def generate(run: Context, exported: Path) -> StageResult:
    """Both models' texts, their scores and their agreement; and the SQNR of the logits."""
    samples = run.inputs.data.verify
    scorers = [scorer for _ in range(2) if (scorer := make_judge(run.settings.eval, samples, samples.interface))]
    findings = _compare(run, exported, samples, scorers)
    findings = Findings.merged(score_findings(*scorers), findings) if scorers else findings
    return StageResult(f"{len(samples)} samples", findings=findings)


@_stage(
    "verify",
    settings=("target", "verify.threads"),
    samples=("verify",),
    inputs=("source.digest",),
    in_runtime=True,
    is_timed=True,
    when=verifies,
)
def timing(run: Context, exported: Path) -> StageResult:
    """The time of a whole text, beside the float model's."""
    source, threads, backend = _source(run), run.settings.verify.threads, backend_of(run.settings.target)
    findings = verification.measure_speed(
        source, ModelFolder(exported, source.graphs), backend, run.inputs.data.verify, threads
    )
    return StageResult(f"{threads} thread{'s' * (threads > 1)}", findings=findings)


def _source(run: Context) -> ModelFolder:
    assert run.inputs.folder is not None
    return run.inputs.folder


def _compare(run: Context, exported: Path, samples: Samples, scorers: list[Scorer]) -> Findings:
    source, backend = _source(run), backend_of(run.settings.target)
    return verification.compare(source, ModelFolder(exported, source.graphs), backend, samples, scorers)
