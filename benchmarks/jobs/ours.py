"""quantmill through its Python API."""

import time
from typing import Any

from benchmarks.processes import Record
from quantmill.api import quantize as run


def quantize(settings: dict[str, Any], output_dir: str) -> Record:
    keywords = {key.replace(".", "__"): value for key, value in settings.items()}
    model, data, evaluation = (keywords.pop(f"{name}__path", None) for name in ("model", "data", "eval"))
    start = time.perf_counter()
    result = run(model, data, eval=evaluation, output_dir=output_dir, **keywords)
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "metrics": result.metrics, "warnings": result.warnings, "notes": result.notes}
