"""Reads a large single-file model without its weights, and copies it with them as external data.

Parsing such a file takes twice its size in memory, here and in ONNX Runtime. External data is memory-mapped instead.
"""

import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import onnx
from google.protobuf.message import DecodeError

from quantmill.graph.io.reader import SMALL_BYTES

MAX_PARSED_BYTES = 2**27  # A file up to this size is parsed whole.
_CHUNK_BYTES = 2**24
_MAX_VARINT_BYTES = 10
_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # Protobuf's wire types.


class Skeleton(NamedTuple):
    proto: onnx.ModelProto
    left_out: dict[int, range]  # By the index of an initializer: where in the file its raw data is.


class _Field(NamedTuple):
    number: int
    start: int
    content: range


def read_skeleton(path: Path) -> Skeleton:
    """Raise `DecodeError` if the file is no ModelProto."""
    if (size := path.stat().st_size) <= MAX_PARSED_BYTES:
        return Skeleton(onnx.ModelProto.FromString(path.read_bytes()), {})
    model, left_out = onnx.ModelProto(), dict[int, range]()
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        for graph in _merge_except(model, onnx.ModelProto.GRAPH_FIELD_NUMBER, data, range(size)):
            for tensor in _merge_except(model.graph, onnx.GraphProto.INITIALIZER_FIELD_NUMBER, data, graph):
                initializer = model.graph.initializer.add()
                for raw in _merge_except(initializer, onnx.TensorProto.RAW_DATA_FIELD_NUMBER, data, tensor):
                    left_out[len(model.graph.initializer) - 1] = raw
    return Skeleton(model, left_out)


def copy_with_external_data(source: Path, skeleton: Skeleton, path: Path) -> None:
    """Write `path` and `path` + ".data". The source must have no external data of its own."""
    model, location = onnx.ModelProto(), f"{path.name}.data"
    model.CopyFrom(skeleton.proto)
    with source.open("rb") as inline, path.with_name(location).open("wb") as external:
        for index, raw in skeleton.left_out.items():
            tensor = model.graph.initializer[index]
            external.write(bytes(-external.tell() % mmap.PAGESIZE))  # An unaligned weight would have to be copied.
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in dict(location=location, offset=external.tell(), length=len(raw)).items():
                tensor.external_data.add(key=key, value=str(value))
            inline.seek(raw.start)
            for start in raw[::_CHUNK_BYTES]:
                external.write(inline.read(min(_CHUNK_BYTES, raw.stop - start)))
    path.write_bytes(model.SerializeToString())


def _merge_except(
    message: onnx.ModelProto | onnx.GraphProto | onnx.TensorProto, number: int, data: mmap.mmap, span: range
) -> Iterator[range]:
    """Merge the fields in `span` into `message`, in their order. Yield instead each large one that has `number`."""
    merged = span.start
    for field in _fields(data, span):
        if field.number == number and len(field.content) > SMALL_BYTES:
            message.MergeFromString(data[merged : field.start])
            yield field.content
            merged = field.content.stop
    message.MergeFromString(data[merged : span.stop])


def _fields(data: mmap.mmap, span: range) -> Iterator[_Field]:
    start = span.start
    while start < span.stop:
        tag, at = _varint(data, start)
        if (wire_type := tag & 7) == _DELIMITED:
            size, at = _varint(data, at)
        elif wire_type == _VARINT:
            size = _varint(data, at)[1] - at
        elif wire_type in _FIXED_BYTES:
            size = _FIXED_BYTES[wire_type]
        else:
            raise DecodeError(f"Unknown wire type at byte {start}")
        if at + size > span.stop:
            raise DecodeError(f"The field at byte {start} is truncated")
        yield _Field(tag >> 3, start, range(at, at + size))
        start = at + size


def _varint(data: mmap.mmap, start: int) -> tuple[int, int]:
    """Return the number, and where it ends."""
    number = 0
    for index, byte in enumerate(data[start : start + _MAX_VARINT_BYTES]):
        number |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return number, start + index + 1
    raise DecodeError(f"The number at byte {start} is truncated")
