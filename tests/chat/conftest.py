import pytest

from benchmarks.generated_decoder import write_checkpoint
from quantmill.chat.builder import build_float
from quantmill.chat.source import open_chat


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("chat") / "checkpoint")


@pytest.fixture(scope="session")
def genai(checkpoint):
    """The float32 folder of GenAI's builder."""
    return build_float(open_chat(str(checkpoint), trust=False), False, checkpoint.with_name("genai")).path
