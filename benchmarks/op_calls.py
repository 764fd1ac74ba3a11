"""Counts the op calls that do work. Views launch no kernel."""

from collections import Counter
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode


class OpCalls(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, op: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if not op.is_view and op.namespace != "profiler":
            self.counts[op.overloadpacket.__name__] += 1
        return op(*arguments, **keywords or {})
