"""Models and shortcuts for the tests of training."""

import functools

import numpy as np

from quantmill.settings import TrainSettings
from quantmill.stages.training import train
from tests.support.models import Case, images, model_from, normal, residual_cnn, run, sqnr_db, weight


@functools.cache
def cnn(target="academic", precision="w3a3"):
    return Case(residual_cnn(), images(256), target, precision)


@functools.cache
def encoder(target="academic", precision="w3a4"):
    """Embedding, attention under a mask, then a feed-forward block. The mask and a shape are side inputs."""
    proto = model_from(
        """g (int64[N,6] ids, int64[N,6] attention_mask) => (float[N,6,16] y) {
            e = Gather(table, ids)
            size = Shape(e)
            seen = Cast<to=9>(attention_mask)
            penalty = Where(seen, zero, lowest)
            mask = Unsqueeze(penalty, one)
            embedded = MatMul(e, w0)
            q = MatMul(embedded, wq)
            k = MatMul(embedded, wk)
            v = MatMul(embedded, wv)
            kt = Transpose<perm=[0,2,1]>(k)
            scores = MatMul(q, kt)
            masked = Add(scores, mask)
            shares = Softmax(masked)
            mix = MatMul(shares, v)
            attended = Add(mix, embedded)
            normed = LayerNormalization(attended, gain)
            up = MatMul(normed, w1)
            bent = Relu(up)
            down = MatMul(bent, w2)
            sum = Add(down, normed)
            y = Reshape(sum, size)
        }""",
        table=normal(32, 16),
        zero=np.float32(0),
        lowest=np.finfo(np.float32).min,
        one=np.array([1]),
        gain=np.ones(16, np.float32),
        **{name: weight(16, 16, seed=seed) for seed, name in enumerate(["w0", "wq", "wk", "wv", "w1", "w2"])},
    )
    return Case(proto, sentences(), target, precision)


def labelled():
    arrays = images(256)
    return Case(residual_cnn(), arrays | {"labels": run(residual_cnn(), arrays)[0].argmax(1)}, "onnxruntime", "w4a8")


def sentences(count=256, seed=0):
    generator = np.random.default_rng(seed)
    mask = np.arange(6) < generator.integers(3, 7, (count, 1))
    return {"ids": generator.integers(0, 32, (count, 6)), "attention_mask": mask.astype(np.int64)}


def start_of(case):
    return case.calibrated("mse")


def trained(case, method="lsq", history=None, checkpoints=None, on_step=None, device="cpu", **settings):
    def record(step, figures):
        history.setdefault(step, {}).update(figures)

    # These tiny layers bear longer steps than real ones, which keeps the tests short.
    usual = dict(steps=60, scope="model", batch_size=32, weight_rate=0.01, bfloat16=device != "cpu")
    settings = TrainSettings(method, **usual | settings)
    on_step = on_step or (record if history is not None else lambda step, figures: None)
    return train(start_of(case), case.data.fit, case.data.select, settings, 0, device, on_step, checkpoints)


def gain_db(case, plan):
    """Of the exported file, on samples that no stage saw."""
    feed = images(128, seed=9) if "x" in case.feed else sentences(128, seed=9)
    expected = run(case.proto, feed)[0]
    after, before = (sqnr_db(expected, run(case.exported(each), feed)[0]) for each in (plan, start_of(case)))
    return after - before


def bytes_of(case, plan):
    return case.exported(plan).read_bytes()
