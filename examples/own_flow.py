"""A Prefect flow with a task of its own between two stages: python own_flow.py MODEL DATA LAYER."""

import sys

from prefect import flow, task

from quantmill import tasks


@task
def keep_input_in_float(state, layer):
    plan = state.plan
    plan.operations[layer].inputs[0].keep_float("it reads outliers")
    return state.with_plan(plan)


@flow
def quantize_with_an_edit(model: str, data: str, layer: str):
    with tasks.open_run(model, data, calibration="minmax") as state:
        for stage in (tasks.load, tasks.dispatch, tasks.observe, tasks.calibrate, tasks.refine, tasks.replan):
            state = stage(state)
        state = keep_input_in_float(state, layer)
        for stage in (tasks.export, tasks.size, tasks.verify, tasks.latency):
            state = stage(state)
        return tasks.finish(state)


if __name__ == "__main__":
    print(quantize_with_an_edit(*sys.argv[1:]).metrics)
