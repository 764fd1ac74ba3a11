import runpy
from pathlib import Path


def test_the_documented_table_is_current():
    generator = runpy.run_path(Path(__file__).parents[2] / "docs" / "generate_op_table.py")
    assert generator["PAGE"].read_text(encoding="utf-8") == generator["page"](), "Run docs/generate_op_table.py."
