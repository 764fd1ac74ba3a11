"""A reader for folders of raw tensors: data.loader._target_=own_reader.read_raw, or data__loader=read_raw."""

import numpy as np


def read_raw(path, dtype="float32", *, request):
    """Each .raw file holds the bytes of one sample. Its shape is that of the model's input, less the batch axis."""
    (spec,) = request.interface.inputs
    for file in request.files:
        if file.suffix == ".raw":
            yield np.fromfile(file, dtype).reshape(spec.shape[1:])
