"""A real TensorRT engine, where TensorRT and a GPU exist. torch holds its buffers."""

import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from quantmill.findings import VerificationError
from quantmill.ort_session import Runner


def version() -> str | None:
    if importlib.util.find_spec("tensorrt") is None or not torch.cuda.is_available():
        return None
    import tensorrt

    return f"TensorRT {tensorrt.__version__} on {torch.cuda.get_device_name()}"


def open_runner(model: Path, threads: int = 0) -> Runner:
    """An engine is built for each shape of the inputs, at the first call with it."""
    engines: dict[object, tuple[Any, Any]] = {}

    def run(feed: Mapping[str, Any]) -> dict[str, Any]:
        shapes = {name: tuple(array.shape) for name, array in feed.items()}
        if (key := tuple(shapes.items())) not in engines:
            engine = _build(model, shapes)
            engines[key] = engine, engine.create_execution_context()
        return _execute(*engines[key], feed)

    return run


def _build(model: Path, shapes: Mapping[str, tuple[int, ...]]) -> Any:
    import tensorrt

    logger = tensorrt.Logger(tensorrt.Logger.ERROR)
    builder = tensorrt.Builder(logger)
    network = builder.create_network(1 << int(tensorrt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = tensorrt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(model)):
        raise VerificationError(f"TensorRT cannot parse {model.name}: {parser.get_error(0)}")
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    for name in (network.get_input(index).name for index in range(network.num_inputs)):
        profile.set_shape(name, shapes[name], shapes[name], shapes[name])
    config.add_optimization_profile(profile)
    built = builder.build_serialized_network(network, config)
    if built is None:
        raise VerificationError(f"TensorRT cannot build an engine from {model.name}. Its log above says why.")
    return tensorrt.Runtime(logger).deserialize_cuda_engine(built)


def _execute(engine: Any, context: Any, feed: Mapping[str, Any]) -> dict[str, Any]:
    import tensorrt

    names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
    types = {name: tensorrt.nptype(engine.get_tensor_dtype(name)) for name in names}
    inputs = {
        name: torch.from_numpy(np.array(feed[name], types[name], order="C")).cuda() for name in feed.keys() & types
    }
    for name, tensor in inputs.items():
        context.set_input_shape(name, tuple(tensor.shape))
    shapes = {name: tuple(context.get_tensor_shape(name)) for name in names if name not in inputs}
    outputs = {name: torch.from_numpy(np.empty(shape, types[name])).cuda() for name, shape in shapes.items()}
    for name, tensor in (inputs | outputs).items():
        context.set_tensor_address(name, tensor.data_ptr())
    if not context.execute_async_v3(torch.cuda.current_stream().cuda_stream):
        raise VerificationError("TensorRT built an engine, but cannot run it. Its log above says why.")
    return {name: tensor.cpu().numpy() for name, tensor in outputs.items()}
