"""The plan of a quantized encoder, read back from its folder."""

import shutil
import tempfile
import weakref
from pathlib import Path

from quantmill.graph.io.model_folder import ENCODER, open_folder
from quantmill.output_ownership import ENCODINGS
from quantmill.quantization import Plan
from quantmill.seq2seq.writer import PLANS
from quantmill.settings import Target
from quantmill.stages.export import MODEL_FILE, read_encodings


def read_encoder_plan(output_dir: Path, target: Target) -> Plan:
    """The encodings take their weights from a model.onnx beside them, which the plan maps for as long as it lives."""
    folder = tempfile.TemporaryDirectory(prefix="quantmill-", ignore_cleanup_errors=True)
    shutil.copytree(output_dir / PLANS / Path(ENCODER).stem, folder.name, dirs_exist_ok=True)
    shutil.copyfile(output_dir / open_folder(str(output_dir)).graphs[0], Path(folder.name, MODEL_FILE))
    plan = read_encodings(Path(folder.name, ENCODINGS), None, target)
    weakref.finalize(plan.model, folder.cleanup)
    return plan
