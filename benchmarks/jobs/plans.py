"""A searched mix of 4 and 8 bits beside random mixes of its size, all made from one refined model."""

import dataclasses
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.jobs.scoring import session
from benchmarks.processes import Record
from quantmill import api
from quantmill.data import first
from quantmill.graph.analysis.compared_tensors import compared_names
from quantmill.ort_session import runner_of
from quantmill.pipeline.inputs import open_inputs
from quantmill.quantization import Plan
from quantmill.settings import GateSettings
from quantmill.settings.run import SearchSettings
from quantmill.stages.export import MODEL_FILE, export
from quantmill.stages.search import costs
from quantmill.stages.search.gate_search import meet_gates
from quantmill.stages.search.held_out import HeldOut
from quantmill.stages.search.replanner import Replanner
from quantmill.stages.search.space import Space

_NARROW, _SAMPLES = "w4a8", 128


def against_random(settings: dict[str, Any], count: int) -> Record:
    """Return each plan's megabytes, and its SQNR on the first samples of eval.path."""
    keywords = {key.replace(".", "__"): value for key, value in settings.items()}
    refined = api.prepare(keywords.pop("model__path"), keywords.pop("data__path"), **keywords)
    assert refined.origin is not None
    run = refined.origin.settings
    with tempfile.TemporaryDirectory() as folder:
        inputs, file = open_inputs(run, Path(folder)), Path(folder, MODEL_FILE)
        replanner, run_float = Replanner(refined, run, inputs.data, "cpu"), runner_of(session(str(inputs.source.path)))
        evaluation = HeldOut(first(inputs.data.verify, _SAMPLES), compared_names(refined.model.ir), run_float)

        def megabytes(plan: Plan) -> float:
            export(plan, run.target, file.parent)
            return file.stat().st_size / 1e6

        def figures(plan: Plan) -> tuple[float, float]:
            return megabytes(plan), evaluation.evaluate(runner_of(session(str(file), exact=True))).sqnr_db

        wide_mb = megabytes(refined)
        gate_mb = (wide_mb + megabytes(replanner.uniform(_NARROW))) / 2
        gated = dataclasses.replace(run, gate=GateSettings(max_size_mb=gate_mb), search=SearchSettings("auto", "size"))
        searched = meet_gates(replanner, gated, inputs.source, inputs.data, "cpu").plan
        space = Space(replanner, run, [_NARROW])
        choices = (_drawn(space, 1e6 * (wide_mb - gate_mb), seed) for seed in range(count))
        others = [figures(replanner.with_overrides(space.overrides(choice))) for choice in choices]
        return {"gate_mb": gate_mb, "searched": figures(searched), "random": others}


def _drawn(space: Space, to_save: float, seed: int) -> dict[str, str]:
    """Start with every layer narrow, and in a random order widen each that still fits."""
    sizes, choice = costs.sizes(space), dict.fromkeys(space.layers, _NARROW)
    for name in np.random.default_rng(seed).permutation(list(choice)):
        fewer = {other: option for other, option in choice.items() if other != name}
        if sizes @ (space.vector({}) - space.vector(fewer)) >= to_save:
            choice = fewer
    return choice
