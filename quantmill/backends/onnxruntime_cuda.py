"""ONNX Runtime's CUDA provider, which the package onnxruntime-gpu holds."""

from pathlib import Path

import onnxruntime as ort
import torch

from quantmill.backends.base import Backend
from quantmill.backends.onnxruntime_writer import OnnxRuntimeWriter
from quantmill.findings import VerificationError
from quantmill.ort_session import Runner, runner_of, session_options
from quantmill.settings.target import BACKENDS

_PROVIDER = "CUDAExecutionProvider"


@BACKENDS.register("onnxruntime-cuda")
class OnnxRuntimeCuda(Backend):
    writer = OnnxRuntimeWriter
    unavailable = "The CUDA provider did not run, as it needs onnxruntime-gpu and a GPU"
    timed_on_cpu = False
    uses_cuda = True

    def version(self) -> str | None:
        if _PROVIDER not in ort.get_available_providers() or not torch.cuda.is_available():
            return None
        return f"ONNX Runtime {ort.__version__} on {torch.cuda.get_device_name()}"

    def open(self, model: Path, threads: int) -> Runner:
        # Left to itself, it multiplies float32 with 10 bits of mantissa.
        options = {"device_id": str(torch.cuda.current_device()), "use_tf32": "0"}
        providers = [(_PROVIDER, options), "CPUExecutionProvider"]
        session = ort.InferenceSession(str(model), session_options(threads=threads), providers, enable_fallback=False)
        if _PROVIDER not in session.get_providers():
            raise VerificationError(
                "ONNX Runtime could not start its CUDA provider. Install the versions of CUDA and cuDNN that this "
                "onnxruntime-gpu was built for."
            )
        return runner_of(session)
