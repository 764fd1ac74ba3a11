"""Runs an ONNX file in one strongly typed TensorRT engine, on the current GPU. torch holds the buffers."""

import importlib
import itertools
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from quantmill.findings import VerificationError

Feed = Mapping[str, Any]


class Engine:
    """Its one optimization profile spans the feeds that `expected` yields, and is tuned for the first that it runs."""

    def __init__(self, model: Path, expected: Callable[[], Iterable[Feed]]) -> None:
        self._tensorrt, self._model, self._expected = importlib.import_module("tensorrt"), model, expected
        self._logger = self._tensorrt.Logger(self._tensorrt.Logger.ERROR)
        self._runtime = self._tensorrt.Runtime(self._logger)  # It must outlive its engine.
        self._device = torch.device("cuda", torch.cuda.current_device())
        self._is_shape: dict[str, bool] = {}  # By input: whether its values decide shapes, and so are in the profile.
        self._bounds: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self._engine: Any = None
        self._context: Any = None

    def __call__(self, feed: Feed) -> dict[str, Any]:
        with torch.cuda.device(self._device):
            if self._context is None or self._widen(feed):
                self._context = self._engine = None
                self._engine = self._build(feed)
                self._context = self._engine.create_execution_context()
            return self._execute(feed)

    def _sizes(self, name: str, feed: Feed) -> np.ndarray:
        return np.array(np.ravel(feed[name]) if self._is_shape[name] else feed[name].shape, np.int64)

    def _widen(self, feed: Feed) -> bool:
        """Return whether the feed lay outside the profile."""
        grew = False
        for name in self._is_shape.keys() & feed.keys():
            sizes = self._sizes(name, feed)
            low, high = self._bounds.get(name, (sizes, sizes))
            grew = grew or bool((sizes < low).any() or (sizes > high).any())
            self._bounds[name] = np.minimum(low, sizes), np.maximum(high, sizes)
        return grew

    def _build(self, feed: Feed) -> Any:
        tensorrt = self._tensorrt
        builder = tensorrt.Builder(self._logger)
        network = builder.create_network(1 << int(tensorrt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = tensorrt.OnnxParser(network, self._logger)
        if not parser.parse_from_file(str(self._model)):
            raise VerificationError(f"TensorRT cannot parse {self._model.name}: {parser.get_error(0)}")
        if not self._is_shape:
            self._is_shape = {
                item.name: item.is_shape_tensor for item in map(network.get_input, range(network.num_inputs))
            }
            for other in itertools.chain([feed], self._expected()):
                self._widen(other)
        config, profile = builder.create_builder_config(), builder.create_optimization_profile()
        for name, (low, high) in self._bounds.items():
            bounds = low.tolist(), self._sizes(name, feed).tolist(), high.tolist()
            (profile.set_shape_input if self._is_shape[name] else profile.set_shape)(name, *bounds)
        config.add_optimization_profile(profile)
        built = builder.build_serialized_network(network, config)
        if built is None:
            raise VerificationError(f"TensorRT cannot build an engine from {self._model.name}. Its log above says why.")
        return self._runtime.deserialize_cuda_engine(built)

    def _execute(self, feed: Feed) -> dict[str, Any]:
        engine, context, tensorrt = self._engine, self._context, self._tensorrt
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        types = {name: np.dtype(tensorrt.nptype(engine.get_tensor_dtype(name))) for name in names}
        on_host = {name for name in names if engine.get_tensor_location(name) == tensorrt.TensorLocation.HOST}
        buffers, shapes = dict[str, torch.Tensor](), dict[str, tuple[int, ...]]()

        def allocate(name: str, size: int) -> int:
            """An empty tensor needs an address too."""
            buffers[name] = torch.empty(
                max(size, 1), dtype=torch.uint8, device="cpu" if name in on_host else self._device
            )
            return buffers[name].data_ptr()

        for name in self._is_shape.keys() & names:
            array = np.array(feed[name], types[name], order="C")
            context.set_input_shape(name, array.shape)
            context.set_tensor_address(name, allocate(name, array.nbytes))
            buffers[name][: array.nbytes] = torch.from_numpy(array.reshape(-1).view(np.uint8))
        outputs, allocator = (
            [name for name in names if name not in self._is_shape],
            _allocator(tensorrt, allocate, shapes),
        )
        for name in outputs:
            shapes[name] = tuple(context.get_tensor_shape(name))
            if -1 in shapes[name]:  # Its size depends on the data.
                context.set_tensor_address(name, 0)
                context.set_output_allocator(name, allocator)
            else:
                context.set_tensor_address(name, allocate(name, int(np.prod(shapes[name])) * types[name].itemsize))
        stream = torch.cuda.current_stream()
        if not context.execute_async_v3(stream.cuda_stream):
            raise VerificationError("TensorRT built an engine, but cannot run it. Its log above says why.")
        stream.synchronize()
        return {name: _as_array(buffers.get(name), shapes[name], types[name]) for name in outputs}


def _allocator(tensorrt: Any, allocate: Callable[[str, int], int], shapes: dict[str, tuple[int, ...]]) -> Any:
    class Allocator(tensorrt.IOutputAllocator):
        def __init__(self) -> None:
            tensorrt.IOutputAllocator.__init__(self)

        def reallocate_output_async(self, name: str, memory: Any, size: int, alignment: int, stream: Any = None) -> int:
            return allocate(name, size)  # torch aligns to 512 bytes.

        reallocate_output = reallocate_output_async

        def notify_shape(self, name: str, shape: Iterable[int]) -> None:
            shapes[name] = tuple(shape)

    return Allocator()


def _as_array(buffer: torch.Tensor | None, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    if buffer is None or 0 in shape:
        return np.empty(shape, dtype)
    return buffer[: int(np.prod(shape)) * dtype.itemsize].cpu().numpy().view(dtype).reshape(shape)
