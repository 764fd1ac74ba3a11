"""Rewrites the tables at the end of ops.md from the op registry: `python docs/generate_op_table.py`."""

import textwrap
from pathlib import Path

import onnx

from quantmill.ops.registry import OPS, Op, Role

PAGE = Path(__file__).parent / "reference" / "ops.md"
MARKER = "<!-- What follows is written by generate_op_table.py. -->\n"


def page() -> str:
    """Return the page's own text with fresh tables."""
    header = "| Op | From opset | Operands that are not data | Passive |\n|---|---|---|---|"
    rows = "\n".join(_row(op_type, OPS[op_type]) for op_type in sorted(OPS))
    others = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain} - set(OPS)
    return (
        f"{PAGE.read_text(encoding='utf-8').partition(MARKER)[0]}{MARKER}\n"
        f"## The {len(OPS)} native ops\n\n{header}\n{rows}\n\n"
        f"## Standard ops that run as islands\n\n{textwrap.fill(', '.join(sorted(others)), 120)}.\n"
    )


def _row(op_type: str, declared: Op) -> str:
    first = min(
        s.since_version for s in onnx.defs.get_all_schemas_with_history() if (s.domain, s.name) == ("", op_type)
    )
    operands = zip(onnx.defs.get_schema(op_type).inputs, declared.roles, strict=False)
    roles = ", ".join(f"`{formal.name}` {role.value}" for formal, role in operands if role is not Role.DATA)
    passive = "some forms" if callable(declared.passive) else "yes" if declared.passive else ""
    return f"| {op_type} | {max(first, declared.since)} | {roles} | {passive} |"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
