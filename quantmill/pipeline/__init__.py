"""The pipeline: its stages, declared once in `stages.py`, and what both runners do around them."""
