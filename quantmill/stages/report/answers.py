"""The answers of a task that changed most, with a small copy of each photo to draw its boxes on."""

import base64
import io
from contextlib import suppress
from typing import Any

from quantmill.data.readers.images import ImageSource
from quantmill.data.readers.text import TextSource
from quantmill.errors import InputError
from quantmill.stages.report.run import Run

_SIDE, _QUALITY = 480, 70


def changed_answers(run: Run) -> list[dict[str, Any]]:
    source, task = run.data.verify.source, run.findings.details["task"]
    rows = [change | {"name": source.name(change["index"])} for change in task["samples"]]
    for row in rows:
        if isinstance(source, TextSource):
            row["input"] = " ".join(source.texts(row["index"]))
        if isinstance(source, ImageSource) and task["kind"] == "boxes":
            with suppress(InputError):  # It has gone since.
                row |= _photo(source, row["index"])
    return rows


def _photo(source: ImageSource, index: int) -> dict[str, Any]:
    photo, jpeg = source.photo(index), io.BytesIO()
    size = photo.size
    photo.thumbnail((_SIDE, _SIDE))
    photo.save(jpeg, "JPEG", quality=_QUALITY)
    return {"size": size, "jpeg": base64.b64encode(jpeg.getvalue()).decode()}
