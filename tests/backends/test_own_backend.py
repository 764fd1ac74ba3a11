"""A third-party backend, by dotted path and by entry point, and the boundary around the built-in ones."""

import ast
import json
import re
import shutil
import sys
from pathlib import Path

import onnx.reference
import pytest

import quantmill
from quantmill.settings.target import BACKENDS
from tests.support.models import model_from, normal, weight

ROOT = Path(__file__).parents[2]
QUICK = dict(target="npu-pow2", calibration="minmax", refine="none")
DATA = normal(32, 16)


def dense(last="Tanh"):
    return model_from(f"g (float[N,16] x) => (float[N,8] y) {{ h = MatMul(x, w) y = {last}(h) }}", w=weight(16, 8))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """A working folder with the example in it."""
    shutil.copy(ROOT / "examples" / "own_backend.py", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr("quantmill.stages.verify.stopwatch._MAX_ROUNDS", 5)
    yield tmp_path
    for name in ("own_backend", "my_chip"):
        sys.modules.pop(name, None)


def install(folder, target="own_backend:Reference"):
    (info := folder / "own_backend-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: own-backend\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[quantmill.backends]\nreference = {target}\n")
    sys.path.append(str(folder))


def with_members(members, **settings):
    Path("my_chip.py").write_text(f"import quantmill\nclass Chip(quantmill.Backend):\n    {members}\n")
    return quantmill.quantize(dense(), DATA, target__runtime="my_chip.Chip", output_dir="out", **QUICK, **settings)


@pytest.mark.parametrize("runtime", ["reference", "own_backend.Reference"])
def test_the_example_exports_scores_and_times(runtime, folder, monkeypatch):
    if runtime == "reference":
        install(folder)
    ran, run = set(), onnx.reference.ReferenceEvaluator.run

    def recording(self, *arguments):
        ran.update(node.op_type for node in self.nodes_)
        return run(self, *arguments)

    monkeypatch.setattr(onnx.reference.ReferenceEvaluator, "run", recording)
    result = quantmill.quantize(dense(), DATA, target__runtime=runtime, output_dir="out", **QUICK)
    assert json.loads(Path("out/reference/layers.json").read_text()) == {"H": "MatMul"}
    assert "QuantizeLinear" in ran and 20 < result.metrics["sqnr_db"] < 60 and result.metrics["speedup"] > 0
    assert any(note.startswith("Scores and latency come from ONNX's reference") for note in result.notes)


def test_the_examples_check_fails_verification():
    with pytest.raises(quantmill.VerificationError, match="'Y' is an op that only ONNX Runtime has"):
        model = dense("com.microsoft.QuickGelu")
        quantmill.quantize(model, DATA, target__runtime="own_backend.Reference", output_dir="out", **QUICK)


def test_extra_files_are_deleted_by_a_later_run_unless_they_were_edited():
    def run(runtime):
        quantmill.quantize(dense(), DATA, target__runtime=runtime, verify="none", output_dir="out", **QUICK)

    file = Path("out/reference/layers.json")
    run("own_backend.Reference")
    run("other")
    assert not file.exists()
    run("own_backend.Reference")
    file.write_text("mine")
    with pytest.raises(quantmill.InputError, match=r"holds reference/layers\.json"):
        run("own_backend.Reference")
    run("other")
    assert file.read_text() == "mine"


def test_a_backend_with_no_overrides_writes_what_other_does():
    own = with_members("pass", verify="none").model_path.read_bytes()
    assert own == quantmill.quantize(dense(), DATA, verify="none", output_dir="out", **QUICK).model_path.read_bytes()


def test_a_profile_gives_the_integer_share():
    opens = "def open(self, model, threads): return super().open(model, threads)"
    profiles = "def profile(self, *_): return [quantmill.Kernel('H', 'MatMul', True, 16 * 4)]"
    assert with_members(f"{opens}\n    {profiles}").metrics["integer_share"] == 50


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ("files = ('../up.txt',)", "names such as 'folder/name'"),
        ("files = ('model.onnx',)", "names such as 'folder/name'"),
        ("def write_files(self, plan, folder, opset): (folder / 'a.txt').touch()", r"Chip wrote a\.txt\. List every"),
    ],
)
def test_files_that_would_be_lost_or_misplaced_are_refused(members, message):
    with pytest.raises(quantmill.InputError, match=message):
        with_members(members)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(target__runtime="referense"), "Did you mean reference"),
        (dict(target__runtime="own_backend.Missing"), "cannot be imported"),
        (dict(target__runtime="json.loads"), r"no subclass of quantmill\.Backend"),
        (dict(target="onnxruntime", target__runtime="reference"), "has no dynamic scales"),
    ],
)
def test_a_wrong_runtime_is_refused_before_the_model_is_read(settings, message, folder):
    install(folder)
    with pytest.raises(quantmill.InputError, match=message):
        quantmill.quantize("missing.onnx", "missing.npz", **QUICK | settings)


@pytest.mark.slow
def test_the_code_in_the_docs_passes_its_test(folder):
    page = (ROOT / "docs" / "extending" / "backend.md").read_text(encoding="utf-8")
    backend, test = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    Path("my_chip.py").write_text(backend)
    exec(test, names := {})
    names["test_the_layers_are_listed"](folder / "out")


def runtime_questions(source):
    """Yield each read of `target.runtime`, comparison with a runtime's name, and import of one backend."""
    names = set(BACKENDS.names()) - {"other"}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            asks = node.attr == "runtime" and "target" in ast.unparse(node.value)
        elif isinstance(node, ast.Compare):
            asks = any(isinstance(part, ast.Constant) and part.value in names for part in ast.walk(node))
        elif isinstance(node, ast.ImportFrom):
            imported = [f"{node.module}.{alias.name}" for alias in node.names]
            asks = any(item.startswith(f"quantmill.backends.{name}") for item in imported for name in names)
        else:
            asks = False
        if asks:
            yield ast.unparse(node)


def test_no_file_outside_the_backends_asks_which_runtime_it_is():
    files = [file for name in ("quantmill", "flows", "tasks") for file in (ROOT / name).rglob("*.py")]
    asked = {
        (file.name, question)
        for file in files
        if not file.is_relative_to(ROOT / "quantmill" / "backends")
        for question in runtime_questions(file.read_text(encoding="utf-8"))
    }
    # This one reads a config.yaml that release 0.1.0 left in output_dir.
    assert asked == {("output_ownership.py", "config['target'].get('runtime') == 'qnn'")}
    for question in ("self._target.runtime", "name in ('qnn',)", "from quantmill.backends import tensorrt"):
        assert list(runtime_questions(question))
