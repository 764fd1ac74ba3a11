"""Export: the QDQ model, its encodings, and the backend's own files."""

from quantmill.stages.export.encodings import MODEL_FILE, encodings_digest, read_encodings
from quantmill.stages.export.stage import export

__all__ = ["MODEL_FILE", "encodings_digest", "export", "read_encodings"]
