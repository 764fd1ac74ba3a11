"""Which stages a model takes."""

from quantmill.pipeline.chat_stages import CHAT_STAGES
from quantmill.pipeline.inputs import Inputs
from quantmill.pipeline.seq2seq_run import Run, Subflow, run_seq2seq
from quantmill.pipeline.seq2seq_stages import SEQ2SEQ_STAGES
from quantmill.pipeline.stage import Stage
from quantmill.pipeline.stages import STAGES
from quantmill.pipeline.state import RunState, run_stage, run_stages

ALL_STAGES = STAGES | CHAT_STAGES | SEQ2SEQ_STAGES


def stages_for(inputs: Inputs) -> dict[str, Stage]:
    return CHAT_STAGES if inputs.chat is not None else SEQ2SEQ_STAGES if inputs.generates else STAGES


def run_all(start: RunState, run: Run = run_stage, subflow: Subflow = lambda name, work: work()) -> RunState:
    if start.inputs.generates:
        return run_seq2seq(start, run, subflow)
    return run_stages(list(stages_for(start.inputs).values()), start, run)
