"""Rewrites the tables at the end of ops.md from the op registry: `python docs/generate_op_table.py`."""

import textwrap
from pathlib import Path

import onnx

from quantmill.ops.registry import OPS, Op, Role
from quantmill.ort_session import operator_schemas

PAGE = Path(__file__).parent / "reference" / "ops.md"
MARKER = "<!-- What follows is written by generate_op_table.py. -->\n"


def page() -> str:
    """Return the page's own text with fresh tables."""
    header = "| Op | From opset | Operands that are not data | Passive |\n|---|---|---|---|"
    builtin = {key: declared for key, declared in sorted(OPS.items()) if declared.is_builtin}
    cells = [_cells(*key, declared) for key, declared in builtin.items()]
    rows = "\n".join(f"| {' | '.join(row)} |" for row in cells if any(row[2:]))
    plain = ", ".join(f"{name} ({since})" for name, since, *rest in cells if not any(rest))
    others = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    others -= {op_type for domain, op_type in builtin if not domain}
    return (
        f"{PAGE.read_text(encoding='utf-8').partition(MARKER)[0]}{MARKER}\n"
        f"## The {len(builtin)} native ops\n\n{header}\n{rows}\n\n"
        f"The others take only data and are not passive (first opset in brackets):\n\n{textwrap.fill(plain, 120)}.\n\n"
        f"## Standard ops that run in the ONNX Runtime fallback\n\n{textwrap.fill(', '.join(sorted(others)), 120)}.\n"
    )


def _cells(domain: str, op_type: str, declared: Op) -> list[str]:
    history = [s for s in onnx.defs.get_all_schemas_with_history() if (s.domain, s.name) == (domain, op_type)]
    history = sorted(history, key=lambda s: s.since_version) or [operator_schemas()[domain, op_type]]
    name, first = f"{domain}.{op_type}".lstrip("."), history[0].since_version
    operands = zip(history[-1].inputs, declared.roles, strict=False)
    roles = ", ".join(f"`{formal.name}` {role.value}" for formal, role in operands if role is not Role.DATA)
    passive = "some forms" if callable(declared.passive) else "yes" if declared.passive else ""
    return [name, str(max(first, declared.since)), roles, passive]


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
