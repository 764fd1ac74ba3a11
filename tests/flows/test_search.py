import re

import numpy as np
import onnx
import yaml

from tests.flows.command import stages
from tests.support.models import layer_stack, normal


def test_a_searched_config_replays_from_the_store_and_an_edit_reuses_the_calibration(command, tmp_path):
    onnx.save(layer_stack(outliers=[1]), tmp_path / "m.onnx")
    np.savez(tmp_path / "data.npz", h0=normal(64, 64))
    words = "model.path=m.onnx", "data.path=data.npz", "calibration=minmax", "refine=none", "verify=none"
    searched = command.call(*words, "search=auto", "search.objective=size", "search.floor_db=30", cwd=tmp_path)
    assert {"search", "replan"} <= set(stages(searched.stdout, "computed")) and re.search(
        r"M1\b.* to w8", searched.stdout
    )
    run = command.runs()[-1]
    assert (run.info.status, run.data.params["search.method"]) == ("FINISHED", "auto"), searched.stderr

    config = yaml.safe_load((tmp_path / "out" / "config.yaml").read_text())
    assert not stages(command.call("--config", "out/config.yaml", cwd=tmp_path).stdout, "computed")
    config["overrides"].append({"name": "M0", "precision": "float", "late": True})
    (tmp_path / "edited.yaml").write_text(yaml.safe_dump(config))
    edited = command.call("--config", "edited.yaml", cwd=tmp_path)
    assert stages(edited.stdout, "computed") == ["replan", "export", "size"]

    table = command.call("compare", run.info.run_id, command.runs()[-1].info.run_id, cwd=tmp_path).stdout
    assert "overrides" in table and max(map(len, table.splitlines())) < 160


def test_a_gated_run_records_the_layers_that_fell_back(command, tmp_path):
    onnx.save(layer_stack(outliers=[1]), tmp_path / "m.onnx")
    np.savez(tmp_path / "data.npz", h0=normal(128, 64))
    words = "model.path=m.onnx", "data.path=data.npz", "calibration=minmax", "refine=none", "gate.min_sqnr_db=20"
    command.call(*words, cwd=tmp_path)
    assert (command.runs()[-1].data.tags["fallback"], command.runs()[-1].data.tags["gates"]) == ("M1: w8a16", "met")
