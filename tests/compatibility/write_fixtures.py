"""Records what a release writes. Run it with that release importable: python write_fixtures.py NEW_FOLDER"""

import dataclasses
import inspect
import json
import os
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import onnx

import quantmill
from quantmill.flows.arguments import GROUPS, setting_names
from quantmill.flows.prefect_api import server_process
from quantmill.settings import choice_names
from quantmill.tasks.recovery import unlogged_folder

ROOT = "/released"  # Stands for the folder that the runs were made in.
INPUTS = ["model.path=model.onnx", "data.path=data.npz"]
# The command, with an MLflow store that fails from the export on.
WITH_MLFLOW_DOWN = """
import sys
from quantmill.flows.cli import main
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
from quantmill.tasks import stages

def refuse(*_, **__):
    raise ConnectionRefusedError

def export(*arguments, export=stages.export_plan):
    SqlAlchemyStore.log_batch = refuse
    export(*arguments)

stages.export_plan = export
sys.exit(main())
"""


def write_inputs():
    random = np.random.default_rng(0)
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]> g (float[N,32] x) => (float[N,4] y)'
        "{ [hidden] h = Gemm(x, w, b) [relu] r = Relu(h) [head] y = MatMul(r, v) }"
    )
    shapes = {"w": (32, 16), "b": (16,), "v": (16, 4)}
    w, b, v = weights = [random.normal(0, 0.3, shape).astype(np.float32) for shape in shapes.values()]
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, weights, shapes))
    onnx.save(model, "model.onnx")
    x = random.normal(size=(128, 32)).astype(np.float32)
    np.savez("data.npz", x=x, labels=((x @ w + b).clip(0) @ v).argmax(1))


def run(*words, code=0, program=("-m", "quantmill")):
    done = subprocess.run([sys.executable, *program, *words], stdout=subprocess.PIPE, text=True, check=False)
    assert done.returncode == code, done.stdout
    return done.stdout


def make_runs(prefect):
    run(*INPUTS, "model.name=tiny", "output_dir=default")
    run(*INPUTS, "-m", "precision=w8,w4a8", "verify=none", "output_dir=sweep")
    search = "target=onnxruntime-avx2", "search=auto", "search.objective=size", "gate.min_sqnr_db=30"
    run(*INPUTS, *search, "train=pact", "train.steps=5", "output_dir=searched")
    Path("compare.json").write_text(run("compare", "--format", "json"))
    prefect.post("/work_pools/", json={"name": "cpu", "type": "process"}).raise_for_status()
    run("deploy", "nightly", "--config", "default/config.yaml")
    os.environ["QUANTMILL_STORE"] = "shared"
    run(*INPUTS, "placement.load=cpu", "placement.wait_seconds=1", "seed=1", code=1)  # Deploys quantmill-stages.
    del os.environ["QUANTMILL_STORE"]
    run(*INPUTS, "target=qnn", "verify=none", "output_dir=qnn", program=("-c", WITH_MLFLOW_DOWN))
    deployments = [
        {"flow": prefect.get(f"/flows/{found['flow_id']}").json()["name"]}
        | {key: found[key] for key in ("name", "entrypoint", "parameters", "parameter_openapi_schema")}
        for found in prefect.post("/deployments/filter").json()
    ]
    Path("deployments.json").write_text(json.dumps(deployments, indent=1))


def describe_interface():
    def parameters(function):
        found = inspect.signature(function).parameters.values()
        return [[item.name, item.kind.name, item.default is not item.empty] for item in found]

    def describe(value):
        if inspect.isfunction(value):
            return {"": parameters(value)}
        own = [base for base in reversed(value.__mro__) if base.__module__.startswith("quantmill")]
        members = {
            name: item for base in own for name, item in vars(base).items() if name == "__init__" or name[0] != "_"
        }
        members |= dict.fromkeys(f.name for f in dataclasses.fields(value)) if dataclasses.is_dataclass(value) else {}
        return {name: parameters(item) if inspect.isfunction(item) else None for name, item in members.items()}

    return {
        "names": {name: describe(getattr(quantmill, name)) for name in quantmill.__all__},
        "settings": list(setting_names()),
        "choices": {group: choice_names(group) for group in GROUPS},
    }


def keep(work, folder):
    with closing(sqlite3.connect("home/mlflow.db")) as database:
        Path("home/mlflow.sql").write_text("\n".join(database.iterdump()))
    Path("interface.json").write_text(json.dumps(describe_interface()))
    [waiting] = Path("home/unlogged").iterdir()  # It is named by a hash of the database's path.
    waiting.rename(unlogged_folder(SimpleNamespace(tracking_uri=f"sqlite:///{ROOT}/home/mlflow.db")))
    [entry, *_] = sorted(Path("home/store/dispatch").glob("*/"))
    [model, *_] = sorted(Path("home/artifacts/models").iterdir(), key=lambda path: path.stat().st_mtime)
    patterns = [
        *("*.*", "default/*", "qnn/**/*", "searched/config.yaml", "searched/metrics.json", "sweep/pareto.png"),
        *("home/mlflow.sql", "home/unlogged/*/*/**/*", "home/artifacts/*/artifacts/metrics.json"),
        *(f"{entry}/*", f"{model}/**/*"),
    ]
    for file in (file for pattern in patterns for file in Path().glob(pattern) if file.is_file()):
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_bytes(file.read_bytes().replace(work.encode(), ROOT.encode()))


def main(folder):
    folder.mkdir()
    with tempfile.TemporaryDirectory() as work, server_process(Path(work, "prefect")) as read_line:
        os.chdir(work)
        url = f"http://127.0.0.1:{read_line()}/api"
        read_line()
        os.environ.update(QUANTMILL_HOME=f"{work}/home", PREFECT_HOME=f"{work}/client", PREFECT_API_URL=url)
        os.environ.update(LOGNAME="user", OMP_NUM_THREADS="1")
        write_inputs()
        make_runs(httpx.Client(base_url=url, trust_env=False))
        keep(work, folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
