"""A training delegate that holds one worker still after its first checkpoint, for a test to kill it there."""

import os
import threading
from pathlib import Path

import quantmill


class Stalling(quantmill.TorchQuantizeDelegate):
    def __init__(self, config, variable, on_home):
        super().__init__()
        self.home, self.on_home = Path(os.environ["QUANTMILL_HOME"]), on_home

    def forward(self, tensor, config):
        if self.home.name == self.on_home and any(self.home.glob("store/train/*.checkpoints/*/*.safetensors")):
            threading.Event().wait()
        return config.fake_quantize(tensor)
