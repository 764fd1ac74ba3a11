"""A model that takes no time to make or to quantize, with labelled samples."""

import numpy as np
import onnx

from tests.support.models import images, residual_cnn, run


def write_tiny(folder):
    """Return the words that name the files."""
    model = residual_cnn()
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "data.npz", **images(64))
    held_out = images(64, seed=1)
    np.savez(folder / "eval.npz", **held_out, labels=run(model, held_out)[0].argmax(1))
    return [f"model.path={folder}/model.onnx", f"data.path={folder}/data.npz", f"eval.path={folder}/eval.npz"]
