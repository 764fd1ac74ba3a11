"""The fused ops of decoders, against ONNX Runtime's kernels."""

import numpy as np
import onnx_ir as ir
import pytest
import torch

from quantmill import ops
from tests.ops.running import assert_same, one_node, run_in_runtime, run_in_torch, runner_for

MS, HEADS, KV_HEADS, WIDTH = "com.microsoft", 4, 2, 32


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


def angles(width):
    turns = np.outer(np.arange(16), 100.0 ** -np.linspace(0, 1, width // 2)).astype(np.float32)
    return np.cos(turns), np.sin(turns)


def gqa(length, pasts, *, room=0, packed=True, rotary=0, later=(), **attributes):
    """`pasts` holds the number of cached tokens of each row."""
    rows, total = len(pasts), max(pasts) + length
    qkv = normal(rows, length, (HEADS + 2 * KV_HEADS) * WIDTH)
    parts = [qkv, None, None] if packed else np.split(qkv, [HEADS * WIDTH, (HEADS + KV_HEADS) * WIDTH], 2)
    cache = normal(2, rows, KV_HEADS, max(pasts) + room, WIDTH)
    cache *= (np.arange(cache.shape[3]) < np.array(pasts)[:, None])[:, None, :, None]
    lengths = [np.array(pasts, np.int32) + length - 1, np.array(total, np.int32)]
    inputs = [*parts, *cache, *lengths, *(angles(rotary) if rotary else [None, None]), *later]
    heads = dict(num_heads=HEADS, kv_num_heads=KV_HEADS, do_rotary=int(rotary > 0))
    return one_node("GroupQueryAttention", inputs, outputs=3, domain=MS, **heads, **attributes)


def rotary(x, positions, width=WIDTH, **attributes):
    return one_node("RotaryEmbedding", [x, np.array(positions), *angles(width)], domain=MS, **attributes)


def skip_norm(*inputs):
    model, feed = one_node("SkipSimplifiedLayerNormalization", inputs, outputs=4, domain=MS, epsilon=1e-3)
    model.graph.node[0].output[1:3] = ["", ""]
    del model.graph.output[1:3]
    return model, feed


def mha_with_cache():
    inputs = [*normal(3, 2, 1, HEADS * WIDTH), None, None, normal(2, HEADS, 1, 6), *normal(2, 2, HEADS, 5, WIDTH)]
    return one_node("MultiHeadAttention", inputs, outputs=3, domain=MS, num_heads=HEADS)


PLACES = [[0, 2, 7], [3, 4, 5]]
CASES = {
    "a prompt": gqa(5, [0, 0]),
    "a prompt with rotary embeddings": gqa(5, [0, 0], rotary=WIDTH, scale=0.3),
    "separate projections": gqa(5, [0, 0], packed=False, rotary=16, rotary_interleaved=1),
    "a decoding step": gqa(1, [6, 6], rotary=WIDTH),
    "rows of different lengths": gqa(1, [6, 3], rotary=WIDTH),
    "a cache with room": gqa(1, [6, 3], room=5, rotary=WIDTH),
    "a second prompt": gqa(3, [4], rotary=WIDTH),
    "a window in a prompt": gqa(7, [0], local_window_size=3),
    "a window in a step": gqa(1, [6, 2], local_window_size=4),
    "capped scores": gqa(5, [0], softcap=1.5),
    "a smooth softmax": gqa(5, [0], smooth_softmax=1),
    "given positions": gqa(1, [6, 3], rotary=WIDTH, later=[np.array([[9], [1]])]),
    "a bias": gqa(3, [0, 0], later=[None, normal(2, 1, 3, 3)]),
    "sinks": gqa(1, [4, 4], later=[None, None, normal(HEADS)]),
    "multi-head attention with a cache": mha_with_cache(),
    "rotary": rotary(normal(2, 3, 2 * WIDTH), PLACES),
    "rotary from an offset": rotary(normal(2, 3, 2 * WIDTH), [4], interleaved=1),
    "rotary by head": rotary(normal(2, 2, 3, WIDTH), PLACES),
    "partly rotary": rotary(normal(2, 3, 2 * WIDTH), PLACES, 16, num_heads=2, rotary_embedding_dim=16),
    "norm": one_node("SimplifiedLayerNormalization", [normal(2, 3, 8), normal(8)], epsilon=1e-3, axis=-1),
    "skip norm": skip_norm(*normal(2, 2, 3, 8), normal(8)),
    "skip norm with a bias": skip_norm(*normal(2, 2, 3, 8), *normal(2, 8)),
}


@pytest.mark.parametrize("case", CASES)
def test_it_is_native_and_agrees_with_the_runtime(case):
    model, feed = CASES[case]
    assert ops.is_native(ir.from_proto(model).graph[0], {"": 21, MS: 1})
    assert_same(run_in_torch(model, feed), run_in_runtime(model, feed))


@pytest.mark.parametrize("case", CASES)
def test_its_gradient_is_the_slope_of_the_runtimes_result(case):
    model, feed = CASES[case]
    tensors = {name: torch.tensor(array) for name, array in feed.items()}
    (y,) = runner_for(model).run(tensors | {"x0": tensors["x0"].requires_grad_()}, ["y0"])
    weights, step = normal(*y.shape)[..., ::-1].copy(), 1e-2
    (y * torch.tensor(weights)).sum().backward()
    direction = torch.nn.functional.normalize(tensors["x0"].grad, dim=list(range(feed["x0"].ndim))).numpy()
    above, below = (run_in_runtime(model, feed | {"x0": feed["x0"] + it * direction})[0] for it in (step, -step))
    slope = ((above - below) * weights).sum() / (2 * step)
    assert slope > 0.1 and tensors["x0"].grad.norm().item() == pytest.approx(slope, rel=0.01)


@pytest.mark.parametrize("case", CASES)
def test_it_stays_on_the_device(case):
    model, feed = CASES[case]
    meta = torch.device("meta")
    tensors = {name: torch.tensor(array).to(meta if array.ndim else "cpu") for name, array in feed.items()}
    assert runner_for(model, meta).run(tensors, ["y0"])[0].device == meta
