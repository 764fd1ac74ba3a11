"""A small encoder, spelled out as exporters write one."""

import numpy as np

from tests.support.models import model_from, normal, weight

_MASKS = {
    "product": "f = Cast<to=1>(rows)  hidden = Sub(one, f)  bias = Mul(hidden, lowest)",
    "where": "seen = Cast<to=9>(rows)  bias = Where(seen, zero, never)",
}


def encoder(mask):
    text = f"""g (int64[N,S] ids, int64[N,S] mask) => (float[N,S,32] y) {{
        e = Gather(table, ids)  rows = Unsqueeze(mask, second)  {_MASKS[mask]}
        mean = ReduceMean<axes=[-1]>(e)  c = Sub(e, mean)  p = Pow(c, two)  var = ReduceMean<axes=[-1]>(p)
        safe = Add(var, epsilon)  root = Sqrt(safe)  unit = Div(c, root)  gained = Mul(unit, gain)
        n = Add(gained, shift)
        q = MatMul(n, wq)  k = MatMul(n, wk)  v = MatMul(n, wv)  kt = Transpose<perm=[0,2,1]>(k)
        s = MatMul(q, kt)  cooled = Div(s, six)  masked = Add(cooled, bias)  soft = Softmax(masked)
        bad = IsNaN(soft)  shares = Where(bad, zero, soft)  mixed = MatMul(shares, v)
        u = MatMul(mixed, wu)  up = Add(u, shift)  d = Div(up, root2)  erf = Erf(d)  more = Add(erf, one)
        gated = Mul(up, more)  act = Mul(gated, half)  y = MatMul(act, wd)
    }}"""
    numbers = dict(one=1, zero=0, two=2, six=6, half=0.5, root2=2**0.5, epsilon=1e-12, never=-np.inf, lowest=-3.4e38)
    table = normal(40, 32)
    table[0] *= 30
    constants = {name: np.float32(number) for name, number in numbers.items()}
    constants |= {f"w{name}": weight(32, 32, seed=seed) for seed, name in enumerate("qkvud")}
    constants |= dict(
        table=table, gain=1 + normal(32, std=0.1), shift=normal(32, seed=1, std=0.1), second=np.int64([1])
    )
    return model_from(text, 13, **constants)


def padded_tokens(count, seed=0):
    generator = np.random.default_rng(seed)
    mask = np.arange(6) < generator.integers(2, 7, (count, 1))
    return {"ids": generator.integers(40, size=(count, 6)), "mask": mask.astype(np.int64)}
