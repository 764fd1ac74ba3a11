"""Export: the only place where Q and DQ nodes exist."""

from quantmill.stages.export.encodings import MODEL_FILE
from quantmill.stages.export.encodings_reader import encodings_digest, read_encodings
from quantmill.stages.export.stage import export

__all__ = ["MODEL_FILE", "encodings_digest", "export", "read_encodings"]
