import hashlib
import shutil

import numpy as np
import onnx
import pytest

from quantmill.errors import InputError
from quantmill.graph import Interface, TensorSpec, load_model, open_model
from quantmill.graph.io.validation import MAX_NESTING
from tests.graph.models import build, normal, op_types, prepare

FEED = {"x": normal(2, 64)}


def linear(seed=0):
    return build("g (float[N,64] x) => (float[N,64] y) { y = MatMul(x, w) }", w=normal(64, 64, seed=seed))


def save_external(folder, model=None, location=None):
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "m.onnx"
    onnx.save(model or linear(), path, save_as_external_data=True, location="m.data", convert_attribute=True)
    if location is not None:
        model = onnx.load(path, load_external_data=False)
        next(entry for entry in model.graph.initializer[0].external_data if entry.key == "location").value = location
        path.write_bytes(model.SerializeToString())
    return path


def refused(model, folder, message):
    with pytest.raises(InputError, match=message) as caught:
        open_model(model, workspace=folder)
    assert "\n" not in str(caught.value)


def test_interface_leaves_out_inputs_with_a_stored_default(tmp_path):
    text = """g (float[N,-1,?,3] x, float[3] b, string[] s) => (float[] y, seq(float[]) z)
        { y = Add(x, b) z = SequenceConstruct(y) }"""
    assert open_model(build(text, b=normal(3)), workspace=tmp_path).interface == Interface(
        (TensorSpec("x", "float32", ("N", None, None, 3)), TensorSpec("s", "object", None)),
        (TensorSpec("y", "float32", None), TensorSpec("z", "object", None)),
    )


def test_digest_follows_the_external_data_and_not_the_place(tmp_path):
    paths = [save_external(tmp_path / name, linear(seed)) for name, seed in [("a", 0), ("b", 0), ("c", 1)]]
    assert paths[0].read_bytes() == paths[2].read_bytes()
    first, moved, retrained = (open_model(path, workspace=tmp_path).digest for path in paths)
    assert first == moved != retrained


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.onnx", b"", "is empty"),
        ("m.onnx", linear().SerializeToString()[:5000], "truncated"),
        ("m.onnx", linear().SerializeToString()[:2], "truncated"),
        ("m.onnx", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        ("m.onnx", b"<!DOCTYPE html><html></html>", "not an ONNX model"),
        ("m.onnx", b"\x80\x04\x95anything", "pickle"),
        ("m.PTH", b"PK\x03\x04", "torch.onnx.export"),
        ("m.pt2", b"PK\x03\x04", "model.trust=true"),
    ],
    ids=range(8),
)
def test_a_file_that_is_no_model_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    refused(tmp_path / name, tmp_path, message)


def test_a_wrong_path_is_refused_with_what_is_near(tmp_path):
    onnx.save(linear(), tmp_path / "model.onnx")
    refused(tmp_path / "modle.onnx", tmp_path, "does not exist. Did you mean model.onnx")
    refused(tmp_path, tmp_path, "is a folder.*model.onnx")
    refused("x" * 5000, tmp_path, "does not exist")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("models:/name/1", "mlflow"),
        ("runs:/0123/model", "mlflow"),
        ("hf://owner/repo", "names no file"),
        ("hf://owner/repo/model.safetensors", "not an .onnx"),
        (42, "is a int"),
        (onnx.ModelProto(), "no graph"),
    ],
    ids=range(6),
)
def test_other_things_are_refused(tmp_path, model, message):
    refused(model, tmp_path, message)


QUANTIZE = "q, s, z = DynamicQuantizeLinear(x) r = Cast<to=1>(q)"


@pytest.mark.parametrize(
    ("body", "functions"),
    [
        ("y = com.microsoft.MatMulNBits(x, x, x)", ""),
        ("y = QLinearConv(x)", ""),
        (f"y = If<then_branch = a () => (float r) {{ {QUANTIZE} }}, else_branch = b () => (float x) {{ }}>(x)", ""),
        ("y = local.f(x)", f'<domain: "local", opset_import: ["" : 17]> f (x) => (r) {{ {QUANTIZE} }}'),
    ],
)
def test_a_quantized_model_is_refused(tmp_path, body, functions):
    refused(build(f"g (float x) => (float y) {{ {body} }}", functions=functions), tmp_path, "already quantized")


def nested(depth):
    model = build("g (float[2] x, bool c) => (float[2] y) { }")
    graph, name = model.graph, "y"
    for level in range(depth):
        other = onnx.parser.parse_graph(f"e () => (float[2] e{level}) {{ e{level} = Neg(x) }}")
        node = graph.node.add(op_type="If", input=["c"], output=[name])
        node.attribute.append(onnx.helper.make_attribute("else_branch", other))
        graph, name = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g, f"t{level}"
        graph.name = "t"
        graph.output.append(onnx.helper.make_tensor_value_info(name, 1, [2]))
    graph.node.add(op_type="Relu", input=["x"], output=[name])
    return model


def test_nesting_up_to_the_limit_loads(tmp_path):
    model = prepare(nested(MAX_NESTING), {"x": normal(2), "c": np.array(True)}, tmp_path)
    assert op_types(model).count("If") == MAX_NESTING


@pytest.mark.parametrize("depth", [MAX_NESTING + 1, 40])
def test_deeper_nesting_is_refused(tmp_path, depth):
    refused(nested(depth), tmp_path, f"more than {MAX_NESTING} deep")


def test_missing_or_short_external_data_is_refused(tmp_path):
    path = save_external(tmp_path)
    refused(onnx.load(path, load_external_data=False), tmp_path, "without its external data")
    (tmp_path / "m.data").write_bytes(bytes(100))
    refused(path, tmp_path, "has 100 bytes, and the model needs 16,384")
    (tmp_path / "m.data").unlink()
    refused(path, tmp_path, "m.data, which is missing")


@pytest.mark.parametrize("location", ["../m.data", "sub/../../m.data", "..\\m.data", "{folder}/m.data", "link"])
def test_external_data_cannot_leave_the_folder(tmp_path, location):
    path = save_external(tmp_path / "model", location=location.format(folder=tmp_path))
    shutil.move(path.with_name("m.data"), tmp_path)
    path.with_name("link").symlink_to(tmp_path / "m.data")
    refused(path, tmp_path, "outside the model's folder")


def test_a_hub_model_comes_with_its_external_data(tmp_path, monkeypatch):
    """The hub's own client reads a cache laid out as it writes one: links into a folder of blobs."""
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository, commit = tmp_path / "cache" / "models--owner--repo", "a" * 40
    snapshot = repository / "snapshots" / commit / "onnx"
    for folder in (snapshot, repository / "blobs", repository / "refs"):
        folder.mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    for file in list(save_external(tmp_path / "upload").parent.iterdir()):
        blob = file.rename(repository / "blobs" / hashlib.sha256(file.read_bytes()).hexdigest())
        (snapshot / file.name).symlink_to(f"../../../blobs/{blob.name}")
    model = prepare("hf://owner/repo/onnx/m.onnx", FEED, tmp_path)
    np.testing.assert_array_equal(model.graph.initializers["w"].const_value.numpy(), normal(64, 64))
    refused("hf://owner/repo/onnx/other.onnx", tmp_path, "Cannot download onnx/other.onnx")


def test_external_data_in_constant_nodes_is_read(tmp_path):
    model = linear()
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=model.graph.initializer.pop()))
    assert op_types(prepare(save_external(tmp_path, model), FEED, tmp_path)) == ["MatMul"]


def test_data_that_the_model_cannot_run_is_refused(tmp_path):
    with pytest.raises(InputError, match="ONNX Runtime cannot run"):
        load_model(open_model(linear(), workspace=tmp_path), {"x": normal(2, 3)})
