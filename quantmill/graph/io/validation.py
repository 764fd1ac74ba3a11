"""Validates a model file and its external data. Each error names a remedy."""

import math
import os
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from quantmill.errors import InputError, suggest
from quantmill.graph.io import protos
from quantmill.graph.io.inline_weights import Skeleton, read_skeleton

MAX_NESTING = 16
_PROTOBUF_LIMIT = 2**31
_IR_VERSION_TAG = b"\x08"  # The first byte of every file that an exporter writes.
_QUANTIZED_PREFIXES = ("QLinear", "QOrdered", "DynamicQuantize", "Quantize", "Dequantize", "MatMulInteger")
QDQ_OPS = ("QuantizeLinear", "DequantizeLinear")
_QUANTIZED_OPS = frozenset(
    {"ConvInteger", "GatherBlockQuantized", "GemmFloat8", "MatMulBnb4", "MatMulFpQ4", "MatMulNBits"}
    | {"QAttention", "QEmbedLayerNormalization", "QGemm", "QMoE"}
)
_TOO_DEEP = f"nests subgraphs more than {MAX_NESTING} deep. Flatten its control flow and export it again."


def require_file(path: Path) -> None:
    if os.path.isdir(path):  # noqa: PTH112 (pathlib raises on a name that is too long)
        found = sorted(str(file) for pattern in ("*.onnx", "*/*.onnx") for file in path.glob(pattern))
        advice = f"such as {found[0]}" if found else "but this folder has none: export the model to ONNX first"
        raise InputError(f"The model {path} is a folder. Give the path of an .onnx file, {advice}.")
    if not os.path.isfile(path):  # noqa: PTH113
        near = sorted(file.name for file in path.parent.glob("*.onnx")) if os.path.isdir(path.parent) else []  # noqa: PTH112
        advice = suggest(path.name, near) if near else "Give the path of an .onnx file, or hf://owner/repo/file.onnx."
        if path.suffix.lower() not in (".onnx", ".pt2"):
            advice += f" A model on Hugging Face is written hf://{'/'.join(path.parts[-2:])}."
        raise InputError(f"The model file {path} does not exist. {advice}")


def read_proto(path: Path) -> onnx.ModelProto:
    """Return the file's content, without its external data or a large file's weights."""
    return checked_skeleton(path).proto


def checked_skeleton(path: Path) -> Skeleton:
    try:
        with path.open("rb") as file:
            head = file.read(64)
        _refuse_other_formats(path, head)
        skeleton = read_skeleton(path)
    except OSError as error:
        raise InputError(f"Cannot read the model {path}: {error.strerror}. Check its permissions.") from error
    except DecodeError as error:
        too_deep = "depth" in str(error).lower()
        raise (InputError(f"The model {path} {_TOO_DEEP}") if too_deep else _unreadable(path, head)) from error
    if not skeleton.proto.graph.output or not skeleton.proto.opset_import:
        raise _unreadable(path, head)
    return skeleton


def _refuse_other_formats(path: Path, head: bytes) -> None:
    if not head:
        raise InputError(f"The model file {path} is empty. Export or download it again.")
    _refuse_lfs_pointer(path, head)
    if path.suffix.lower() in (".pt", ".pth", ".ckpt", ".pkl") or (head[0] == 0x80 and head[1:2] in b"\2\3\4\5"):
        raise InputError(
            f"{path} is a pickle, which can run code when loaded, so quantmill does not open it. Export the model "
            "with torch.onnx.export, or pass the nn.Module to quantmill.quantize."
        )
    if path.stat().st_size >= _PROTOBUF_LIMIT:
        raise InputError(f"{path} is over 2 GB, which no ONNX file can be. Export the model with external data.")


def _refuse_lfs_pointer(path: Path, head: bytes) -> None:
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository.")


def _unreadable(path: Path, head: bytes) -> InputError:
    if head.startswith(_IR_VERSION_TAG):
        return InputError(f"The model file {path} is truncated or damaged. Export or download it again.")
    return InputError(
        f"{path} is not an ONNX model. Export the model to ONNX first, with torch.onnx.export, tf2onnx or the like."
    )


def refuse_quantized(model: onnx.ModelProto, path: Path) -> None:
    """QDQ nodes are taken over as the graph is loaded."""
    for op_type in (node.op_type for node in protos.all_nodes(model) if node.op_type not in QDQ_OPS):
        if op_type in _QUANTIZED_OPS or op_type.startswith(_QUANTIZED_PREFIXES):
            raise already_quantized(path, f"it has a {op_type} node")


def already_quantized(path: Path, cause: str) -> InputError:
    return InputError(
        f"The model {path} is already quantized, in a form that cannot be taken over: {cause}. "
        "Give the float model that it was made from, or one with static QDQ nodes."
    )


def refuse_deep_nesting(model: onnx.ModelProto, path: Path) -> None:
    functions = {(function.domain, function.name, function.overload): function for function in model.functions}
    depths: dict[tuple[str, str, str], int] = {}

    def depth_of(nodes: Iterable[onnx.NodeProto]) -> int:
        deepest = 0
        for node in nodes:
            key = node.domain, node.op_type, node.overload
            if key in functions and key not in depths:
                depths[key] = MAX_NESTING + 1  # Seen only by a function that calls itself.
                depths[key] = depth_of(functions[key].node)
            deepest = max(
                deepest, depths.get(key, 0), *(1 + depth_of(subgraph.node) for subgraph in protos.subgraphs_of(node))
            )
        return deepest

    if depth_of(model.graph.node) > MAX_NESTING:
        raise InputError(f"The model {path} {_TOO_DEEP}")


def external_locations(model: onnx.ModelProto, name: str) -> dict[str, int]:
    """Return the relative path of each external data file, and how many bytes it must have."""
    needed: dict[str, int] = {}
    for tensor in protos.external_tensors(model):
        fields = {entry.key: entry.value for entry in tensor.external_data}
        location = fields.get("location", "")
        if PureWindowsPath(location).anchor or os.path.normpath(location.replace("\\", "/")).split(os.sep)[0] == "..":  # noqa: PTH206
            raise _outside(name, location)
        numbers = [fields.get("offset", "0"), fields.get("length", "0")]
        if not location or "\0" in location or not all(number.isdecimal() for number in numbers):
            raise InputError(f"The model {name} has a damaged record of where '{tensor.name}' is. Export it again.")
        size = math.ceil(math.prod(tensor.dims) * ir.DataType(tensor.data_type).itemsize)
        needed[location] = max(needed.get(location, 0), int(numbers[0]) + max(size, int(numbers[1])))
    return needed


def external_files(model: onnx.ModelProto, path: Path) -> list[Path]:
    """Return the model's external data files, which are all there, whole and inside its folder."""
    # In a download cache the model is a link into a folder of blobs, and so is its data.
    folders = path.parent.resolve(), path.resolve().parent
    files = []
    for location, size in sorted(external_locations(model, str(path)).items()):
        file = path.parent / location
        if not any(Path(os.path.realpath(file)).is_relative_to(folder) for folder in folders):
            raise _outside(str(path), location)
        _require_whole(file, size, path)
        files.append(file)
    return files


def _require_whole(file: Path, size: int, model: Path) -> None:
    if not os.path.isfile(file):  # noqa: PTH113
        raise InputError(f"The model {model} keeps weights in {file}, which is missing. Copy that file there too.")
    try:
        with file.open("rb") as opened:
            _refuse_lfs_pointer(file, opened.read(64))
    except OSError as error:
        raise InputError(f"Cannot read the weights {file}: {error.strerror}. Check its permissions.") from error
    if file.stat().st_size < size:
        raise InputError(
            f"The weights file {file} is truncated: it has {file.stat().st_size:,} bytes, and the model needs "
            f"{size:,}. Export or download it again."
        )


def _outside(model: str, location: str) -> InputError:
    return InputError(
        f"The model {model} keeps weights in '{location}', which leads outside the model's folder. "
        "Save the model again with its external data beside it."
    )
