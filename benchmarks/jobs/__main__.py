"""python -m benchmarks.jobs MODULE.FUNCTION ARGUMENTS RESULT"""

import importlib
import json
import sys
import traceback
from pathlib import Path

from benchmarks.processes import peak_megabytes


def main(job: str, arguments: str, result: str) -> None:
    module, function = job.rsplit(".", 1)
    try:
        record = getattr(importlib.import_module(f"benchmarks.jobs.{module}"), function)(**json.loads(arguments))
    except Exception as error:  # Whatever a tool raises is its result.
        traceback.print_exc()
        record = {"failed": f"{type(error).__name__}: {' '.join(str(error).split())}"}
    Path(result).write_text(json.dumps(record | {"peak_mb": peak_megabytes("self")}), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
