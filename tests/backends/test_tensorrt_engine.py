"""Our use of TensorRT's API, against a fake that keeps to its documented rules. It shows nothing of TensorRT itself."""

import contextlib
import ctypes
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import quantmill
from quantmill.backends import backend_of
from quantmill.data import open_data
from quantmill.errors import InputError
from quantmill.graph import open_model
from quantmill.settings import DataSettings, EvalSettings
from tests.support.models import model_from, normal, target_of, token_ids, transformer

TYPES = {"x": np.float32, "count": np.int64, "y": np.float32}


class FakeContext:
    """Computes y = x[x > 0][:count], whose size depends on the data. `count` is a shape input."""

    def __init__(self, profile):
        self.profile, self.shapes, self.addresses, self.allocators = profile, {}, {}, {}
        self.set_input_shape, self.set_tensor_address = self.shapes.__setitem__, self.addresses.__setitem__
        self.set_output_allocator = self.allocators.__setitem__

    def get_tensor_shape(self, name):
        return (-1,)

    def read(self, name):
        size = int(np.prod(self.shapes[name])) * np.dtype(TYPES[name]).itemsize
        return np.frombuffer(ctypes.string_at(self.addresses[name], size), TYPES[name])

    def execute_async_v3(self, stream):
        x, count = self.read("x"), self.read("count")
        for sizes, (low, _, high) in ((self.shapes["x"], self.profile["x"]), (count, self.profile["values of count"])):
            assert np.all(np.less_equal(low, sizes) & np.less_equal(sizes, high))
        y, allocator = x[x > 0][: count[0]], self.allocators["y"]
        ctypes.memmove(allocator.reallocate_output_async("y", 0, y.nbytes, 256, stream), y.tobytes(), y.nbytes)
        allocator.notify_shape("y", y.shape)
        return True


@pytest.fixture
def profiles(monkeypatch):
    """Of each engine that is built."""
    built = []

    def new_profile():
        built.append(profile := {})
        return SimpleNamespace(
            set_shape=lambda name, *bounds: profile.update({name: bounds}),
            set_shape_input=lambda name, *bounds: profile.update({f"values of {name}": bounds}),
        )

    inputs = [SimpleNamespace(name=name, is_shape_tensor=name == "count") for name in ("x", "count")]
    builder = SimpleNamespace(
        create_network=lambda flags: SimpleNamespace(num_inputs=2, get_input=inputs.__getitem__),
        create_builder_config=lambda: SimpleNamespace(add_optimization_profile=lambda profile: 0),
        create_optimization_profile=new_profile,
        build_serialized_network=lambda network, config: b"engine",
    )
    engine = SimpleNamespace(
        num_io_tensors=3,
        get_tensor_name=list(TYPES).__getitem__,
        get_tensor_dtype=TYPES.get,
        get_tensor_location=lambda name: "host",  # As there is no GPU.
        create_execution_context=lambda: FakeContext(built[-1]),
    )
    tensorrt = SimpleNamespace(
        Logger=type("Logger", (int,), {"ERROR": 1}),
        Runtime=lambda logger: SimpleNamespace(deserialize_cuda_engine=lambda content: engine),
        Builder=lambda logger: builder,
        OnnxParser=lambda network, logger: SimpleNamespace(parse_from_file=lambda path: True),
        NetworkDefinitionCreationFlag=SimpleNamespace(STRONGLY_TYPED=1),
        TensorLocation=SimpleNamespace(HOST="host"),
        IOutputAllocator=type("IOutputAllocator", (), {}),
        nptype=lambda dtype: dtype,
    )
    monkeypatch.setitem(sys.modules, "tensorrt", tensorrt)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext({1: None}[device.index]))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=0, synchronize=lambda: None))
    return built


def test_one_engine_on_the_current_gpu_serves_every_shape_of_the_samples(profiles, tmp_path):
    text = "g (float[N,S] x, int64[1] count) => (float[N,S] y) { y = Relu(x) }"
    source = open_model(model_from(text), workspace=tmp_path)
    rows = [{"x": normal(3 + at % 20), "count": np.int64([1 + at % 5])} for at in range(80)]
    samples = open_data(DataSettings(), EvalSettings(), source.interface, 0, source=rows).calibration
    run = backend_of(target_of("tensorrt"), samples).open(source.path, 0)
    feeds = [batch.inputs for batch in samples.batches()]
    for feed in feeds:
        np.testing.assert_array_equal(run(feed)["y"], feed["x"][feed["x"] > 0][: feed["count"][0]])
    assert len({feed["x"].shape for feed in feeds}) > 10 and len(profiles) == 1
    assert run({"x": -np.ones((1, 99), np.float32), "count": np.int64([9])})["y"].shape == (0,) and len(profiles) == 2


def test_a_block_size_that_tensorrt_lacks_is_refused_before_calibration(monkeypatch):
    monkeypatch.setattr("quantmill.stages.calibration.collect_statistics", None)
    with pytest.raises(InputError, match=r"block_size is 32.*Give 64 or 128"):
        quantmill.prepare(transformer(), token_ids(), target="tensorrt", precision="w4", target__weights__block_size=32)
