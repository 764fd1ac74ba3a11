import pytest
import torch

import quantmill
from tests.engine.building import images, residual_cnn

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no CUDA device.")]


@pytest.mark.parametrize("train", ["none", "lsq", "pact"])
def test_cuda_is_as_accurate_as_the_cpu(tmp_path, train):
    settings = dict(precision="w4a8", train=train, train__steps=30, output_dir=tmp_path)
    cpu, cuda = (
        quantmill.quantize(residual_cnn(), images(512), device=device, **settings).metrics for device in ("cpu", "cuda")
    )
    assert cuda["sqnr_db"] == pytest.approx(cpu["sqnr_db"], abs=2)
    assert cuda["simulation_sqnr_db"] > cuda["sqnr_db"] + 6
