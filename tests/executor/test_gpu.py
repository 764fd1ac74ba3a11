import pytest
import torch

import quantmill
from tests.support.models import images, residual_cnn
from tests.support.training import cnn, encoder, gain_db, trained

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no CUDA device.")]


@pytest.mark.parametrize("train", ["none", "lsq", "pact"])
def test_cuda_is_as_accurate_as_the_cpu(tmp_path, train):
    settings = dict(precision="w4a8", train=train, train__steps=30, output_dir=tmp_path)
    cpu, cuda = (
        quantmill.quantize(residual_cnn(), images(512), device=device, **settings).metrics for device in ("cpu", "cuda")
    )
    assert cuda["sqnr_db"] == pytest.approx(cpu["sqnr_db"], abs=2)
    assert cuda["simulation_sqnr_db"] > cuda["sqnr_db"] + 6


@pytest.mark.parametrize("case", [cnn, encoder])
def test_both_scopes_gain_as_much_on_cuda(case, tmp_path):
    settings = dict(scope="both", steps=30, cache_mb=0, weight_rate=0.0025)
    cpu, cuda = (trained(case(), device=name, checkpoints=tmp_path / name, **settings) for name in ("cpu", "cuda"))
    assert gain_db(case(), cuda) == pytest.approx(gain_db(case(), cpu), abs=2) and cuda.tuned["w1"].is_cpu
