"""A tiny encoder and decoder in Optimum's layouts, with a tied table and outlier channels that smoothing moves."""

import json
import random

import numpy as np
import onnx
import onnx_ir as ir
from tokenizers import Tokenizer, models, pre_tokenizers

from quantmill.graph.io.merged_decoder import merge_decoders
from tests.support.models import model_from

WORDS = ["<pad>", "</s>", "<unk>", *(f"{a}{b}" for a in ("ba", "do", "fi", "ku", "le") for b in "mnprstvwxyz")]
WIDTH, LENGTH = 64, 24
_CACHE = "float[batch,1,{},64]"
_NAMES = {
    f"{short}{side[0]}{kind[0]}": f"{name}.0.{side}.{kind}"
    for short, name in (("past_", "past_key_values"), ("new_", "present"))
    for side in ("decoder", "encoder")
    for kind in ("key", "value")
}


def _weights():
    chance = np.random.default_rng(0)
    shapes = dict.fromkeys(("e1", "e2", "wq", "wk", "wv", "wo", "cq", "ck", "cv", "co", "up", "down"), (WIDTH, WIDTH))
    weights = {name: chance.normal(size=shape) / 8 for name, shape in shapes.items()}
    weights |= {"table": chance.normal(size=(len(WORDS), WIDTH)), "gain": np.ones(WIDTH), "uneven": np.ones(WIDTH)}
    weights["uneven"][:3] = 40
    weights["up"][:3] /= 40
    weights["down"] *= 4
    return {name: array.astype(np.float32) for name, array in weights.items()} | {
        "one": np.array([1]),
        "unit": np.float32(1),
    }


def _graph(text):
    model = model_from(text, 18, **{name: array for name, array in _weights().items() if name in text})
    model = ir.from_proto(model)
    for value in (*model.graph.inputs, *model.graph.outputs):
        value.name = _NAMES.get(value.name, value.name)
    ir.passes.common.RemoveUnusedNodesPass()(model)
    return model


def encoder():
    return _graph("""g (int64[batch,n] input_ids) => (float[batch,n,64] last_hidden_state) {
        x = Gather(table, input_ids)  h = MatMul(x, e1)  r = Relu(h)  d = MatMul(r, e2)  s = Add(x, d)
        last_hidden_state = LayerNormalization(s, gain) }""")


def decoder(is_cached):
    own, its = _CACHE.format("past"), _CACHE.format("n")
    inputs = (
        f"{own} past_dk, {own} past_dv, {its} past_ek, {its} past_ev"
        if is_cached
        else "float[batch,n,64] encoder_hidden_states"
    )
    outputs = f"{_CACHE.format('all')} new_dk, {_CACHE.format('all')} new_dv" + f", {its} new_ek, {its} new_ev" * (
        not is_cached
    )
    if is_cached:
        caches = """new_dk = Concat<axis=2>(past_dk, k4)  new_dv = Concat<axis=2>(past_dv, v4)
            ek = Identity(past_ek)  ev = Identity(past_ev)"""
        masked = "scores = Identity(raw)"
    else:
        caches = """new_dk = Identity(k4)  new_dv = Identity(v4)
            ek3 = MatMul(encoder_hidden_states, ck)  new_ek = Unsqueeze(ek3, one)  ek = Identity(new_ek)
            ev3 = MatMul(encoder_hidden_states, cv)  new_ev = Unsqueeze(ev3, one)  ev = Identity(new_ev)"""
        masked = """size = Shape(raw)  all = Expand(unit, size)  seen = Trilu<upper=0>(all)
            hidden = Log(seen)  scores = Add(raw, hidden)"""
    return _graph(f"""g (int64[batch,t] input_ids, {inputs}) => (float[batch,t,{len(WORDS)}] logits, {outputs}) {{
        x = Gather(table, input_ids)  q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
        q4 = Unsqueeze(q, one)  k4 = Unsqueeze(k, one)  v4 = Unsqueeze(v, one)  {caches}
        kt = Transpose<perm=[0,1,3,2]>(new_dk)  raw = MatMul(q4, kt)  {masked}
        shares = Softmax(scores)  a4 = MatMul(shares, new_dv)  a = Squeeze(a4, one)  o = MatMul(a, wo)  y = Add(x, o)
        c = MatMul(y, cq)  c4 = Unsqueeze(c, one)  et = Transpose<perm=[0,1,3,2]>(ek)  cross = MatMul(c4, et)
        parts = Softmax(cross)  b4 = MatMul(parts, ev)  b = Squeeze(b4, one)  p = MatMul(b, co)  z = Add(y, p)
        wide = LayerNormalization(z, uneven)  u = MatMul(wide, up)  h = Relu(u)  d = MatMul(h, down)  w = Add(z, d)
        end = LayerNormalization(w, gain)  tied = Transpose(table)  logits = MatMul(end, tied) }}""")


def write_tokenizer(folder):
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(WORDS[:3])
    tokenizer.save(str(folder / "tokenizer.json"))


def write_export(folder, layout):
    """`layout` is merged, split, or uncached, whose decoder reads the whole text at each step."""
    (place := folder / ("onnx" if layout == "merged" else "")).mkdir(parents=True)
    graphs = {"encoder_model": encoder(), "decoder_model": decoder(False), "decoder_with_past_model": decoder(True)}
    if layout == "merged":
        graphs["decoder_model_merged"] = merge_decoders(
            graphs.pop("decoder_model"), graphs.pop("decoder_with_past_model")
        )
    elif layout == "uncached":
        del graphs["decoder_with_past_model"]
    for name, model in graphs.items():
        onnx.save(ir.to_proto(model), place / f"{name}.onnx")
    write_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps({"architectures": ["TinyForConditionalGeneration"]}))
    rules = {"decoder_start_token_id": 0, "eos_token_id": 1, "max_length": LENGTH, "min_length": 4}
    (folder / "generation_config.json").write_text(
        json.dumps(rules | {"suppress_tokens": [0, 2], "no_repeat_ngram_size": 1})
    )
    return folder


def sentences(count, seed=0):
    chance = random.Random(seed)
    return [" ".join(chance.choices(WORDS[3:], k=chance.randint(4, 12))) for _ in range(count)]
