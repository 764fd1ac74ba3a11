"""Export: the only place where Q and DQ nodes exist."""

from quantmill.stages.export.stage import MODEL_FILE, export

__all__ = ["MODEL_FILE", "export"]
