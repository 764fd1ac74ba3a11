"""Failures that are not the input's fault: which are worth another try, and how they are worded."""

import errno
import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from quantmill.credentials import redact
from quantmill.errors import InputError
from quantmill.stages.findings import VerificationError
from quantmill.tasks.environment import home

_LEAST_FREE_BYTES = 4 << 20
_FULL = ("No space left on device", "Disk quota exceeded", "database or disk is full")
# By name, so that no client library is imported only to ask: botocore's, httpx's, requests' and urllib3's.
_TRANSIENT = {"ConnectionError", "HTTPClientError", "TransportError", "TimeoutError", "MaxRetryError", "TransientError"}
_TRANSIENT_ERRNOS = (errno.EBUSY, errno.ESTALE, errno.EREMOTEIO if hasattr(errno, "EREMOTEIO") else errno.EIO)


class ServiceError(Exception):
    """The run failed, and not for its input. The message says all; the command line exits 1."""


class TransientError(ServiceError):
    """The same work may well succeed in a moment."""


def is_transient(error: BaseException) -> bool:
    """A refusal counts only if a lost connection lies behind it, as when a download fails."""
    return any(
        _TRANSIENT & {kind.__name__ for kind in type(link).__mro__} or getattr(link, "errno", 0) in _TRANSIENT_ERRNOS
        for link in _chain(error)
    )


@contextmanager
def explaining_faults() -> Iterator[None]:
    """Put a full disk and a failed verification in one line, and keep credentials out of any error."""
    try:
        yield
    except Exception as error:
        for link in _chain(error):
            if any(words in str(link) for words in _FULL):
                raise _full_disk(getattr(link, "filename2", None) or getattr(link, "filename", None)) from None
        if type(error).__name__ == "PrefectHTTPStatusError":  # The embedded server does not say why it fails.
            require_room()
        if isinstance(error, VerificationError):
            raise ServiceError(redact(str(error))) from None
        if all(redact(str(link)) == str(link) for link in _chain(error)):
            raise
        if isinstance(error, InputError) and not is_transient(error):
            raise InputError(redact(str(error))) from None
        raise (TransientError if is_transient(error) else ServiceError)(describe(error)) from None


def require_room() -> None:
    """Prefect's and MLflow's databases are in the home, and fail obscurely when they cannot grow."""
    usage = shutil.disk_usage(home())
    if usage.total and usage.free < _LEAST_FREE_BYTES:  # Some network file systems report no size at all.
        raise _full_disk(home()) from None


def _full_disk(place: object) -> ServiceError:
    return ServiceError(
        f"The disk is full{f' at {place}' if place else ''}. Nothing stored is harmed. Make room, as with "
        "quantmill cache --max-size 5GB, and the same command goes on from the finished stages."
    )


def describe(error: BaseException) -> str:
    own = isinstance(error, InputError | ServiceError)
    return redact(str(error) if own else f"{type(error).__name__}: {error}".rstrip(": "))


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
