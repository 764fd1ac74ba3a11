"""Tiny decoders for the tests: GenAI folders in half precision, and exports in Optimum's layouts."""

import json
import os
import shutil
from unittest import mock

import numpy as np
import onnx
from onnx import helper, numpy_helper
from scipy.special import log_softmax

import quantmill
from benchmarks.generated_decoder import HIDDEN, VOCABULARY, WIDTH, write_config, write_tokenizer

TEXT = " ".join(f"Line {number} says that {number} times 7 is {number * 7}." for number in range(120))


def with_type(source, folder, dtype):
    """Copy a float32 GenAI folder as the builder writes one for a GPU."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model.onnx*"))
    model = onnx.load(source / "model.onnx")
    for tensor in (tensor for tensor in model.graph.initializer if tensor.data_type == onnx.TensorProto.FLOAT):
        array = numpy_helper.to_array(tensor).astype(helper.tensor_dtype_to_np_dtype(dtype))
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
            value.type.tensor_type.elem_type = dtype
    onnx.save(model, folder / "model.onnx")
    config = json.loads((folder / "genai_config.json").read_text())
    config["model"]["decoder"]["session_options"]["provider_options"] = [{"cuda": {}}]
    (folder / "genai_config.json").write_text(json.dumps(config))
    return folder


_CACHE = f"float[batch,1,past,{WIDTH}]"
_PAST = f", {_CACHE} pk, {_CACHE} pv"
_OUTPUTS = f"float[batch,length,{VOCABULARY}] logits, float[batch,1,total,{WIDTH}] nk, float[batch,1,total,{WIDTH}] nv"
_NAMES = {
    "pk": "past_key_values.0.key",
    "pv": "past_key_values.0.value",
    "nk": "present.0.key",
    "nv": "present.0.value",
}


def _block(has_past, outputs=("logits", "nk", "nv")):
    """One block in standard ops, with a Gemm, a bias, a layer norm and a tied table that is stored twice."""
    logits, keys, values = outputs
    joined = "Concat<axis=2>(pk, k4)", "Concat<axis=2>(pv, v4)"
    return f"""
        x = Gather(table, input_ids)  n = LayerNormalization(x, gain, shift)
        q = MatMul(n, wq)  k = MatMul(n, wk)  v0 = MatMul(n, wv)  v = Add(v0, bias)
        q4 = Unsqueeze(q, one)  k4 = Unsqueeze(k, one)  v4 = Unsqueeze(v, one)
        {keys} = {joined[0] if has_past else "Identity(k4)"}  {values} = {joined[1] if has_past else "Identity(v4)"}
        kt = Transpose<perm=[0,1,3,2]>({keys})  raw = MatMul(q4, kt)  size = Shape<start=2>(raw)
        rows, columns = Split<num_outputs=2>(size)  past1 = Sub(columns, rows)  past = Squeeze(past1)
        ones = Expand(unit, size)  seen = Trilu<upper=0>(ones, past)  hidden = Log(seen)  scores = Add(raw, hidden)
        shares = Softmax(scores)  a4 = MatMul(shares, {values})  a = Squeeze(a4, one)  o = MatMul(a, wo)  y = Add(x, o)
        flat = Reshape(y, as_rows)  up = Gemm<transB=1>(flat, wu, up_bias)  h = Relu(up)  down = MatMul(h, wd)
        shape = Shape(y)  mlp = Reshape(down, shape)  z = Add(y, mlp)  {logits} = MatMul(z, head)
    """


def _graph(inputs, body, path):
    signature = f"g (int64[batch,length] input_ids, int64[batch,total] attention_mask{inputs}) => ({_OUTPUTS})"
    text = f'<ir_version: 9, opset_import: ["": 18]> {signature} {{ {body} }}'
    model, random = onnx.parser.parse_model(text), np.random.default_rng(0)
    shapes = dict.fromkeys(("wq", "wk", "wv", "wo"), (WIDTH, WIDTH)) | dict(wu=(HIDDEN, WIDTH), wd=(HIDDEN, WIDTH))
    shapes |= dict(table=(VOCABULARY, WIDTH), shift=WIDTH, bias=WIDTH, up_bias=HIDDEN)
    arrays = {name: random.normal(0, 0.1, shape).astype(np.float32) for name, shape in shapes.items()}
    arrays |= dict(head=arrays["table"].T, gain=random.lognormal(0, 0.5, WIDTH).astype(np.float32))
    arrays |= dict(one=np.array([1]), as_rows=np.array([-1, WIDTH]), unit=np.ones((), np.float32))
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in arrays.items())
    graphs = [model.graph, *(item.g for node in model.graph.node for item in node.attribute)]
    for ports in (ports for graph in graphs for node in graph.node for ports in (node.input, node.output)):
        ports[:] = [_NAMES.get(name, name) for name in ports]
    for value in (*model.graph.input, *model.graph.output):
        value.name = _NAMES.get(value.name, value.name)
    path.parent.mkdir(exist_ok=True)
    onnx.save(model, path)


def write_optimum(folder, layout):
    """The layouts are one file with a cache, two files, and the two merged under an If, in onnx/."""
    folder.mkdir(parents=True)
    write_config(folder)
    write_tokenizer(folder)
    if layout == "single":
        _graph(_PAST, _block(True), folder / "model.onnx")
    elif layout == "split":
        _graph("", _block(False), folder / "decoder_model.onnx")
        _graph(_PAST, _block(True), folder / "decoder_with_past_model.onnx")
    else:
        then, other = (f"b () => (float[] l, float[] c, float[] d) {{ {_block(it, 'lcd')} }}" for it in (True, False))
        body = f"logits, nk, nv = If<then_branch={then}, else_branch={other}>(use_cache_branch)"
        _graph(f"{_PAST}, bool[1] use_cache_branch", body, folder / "onnx" / "decoder_model_merged.onnx")
    return folder


def quantized(model, folder, data=None, **settings):
    small = dict(precision="w4", data__samples=32, data__max_length=48, output_dir=folder)
    return quantmill.quantize(model, data, **small | settings)


def bits_of(folder):
    return {layer["name"]: layer["bits"] for layer in json.loads((folder / "encodings.json").read_text())["layers"]}


def genai_logits(folder, ids):
    """Return those after each token, by decoding in ONNX Runtime GenAI."""
    with mock.patch.dict(os.environ, ORT_DISABLE_TELEMETRY="1"):
        import onnxruntime_genai as genai

        model = genai.Model(str(folder))
        generator, found = genai.Generator(model, genai.GeneratorParams(model)), []
        for token in ids:
            generator.append_tokens(np.array([token], np.int32))
            found.append(np.array(generator.get_logits()).ravel())
    return np.stack(found)


def kl(exact, actual):
    ideal, given = (log_softmax(np.asarray(it, np.float64), -1) for it in (exact, actual))
    return (np.exp(ideal) * (ideal - given)).sum(-1).mean()
