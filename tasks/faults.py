"""Failures that are not the input's fault: which are retried, and their messages."""

import errno
import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from quantmill.credentials import redact
from quantmill.errors import InputError, LostRankError
from quantmill.findings import VerificationError
from quantmill.tasks.environment import home

_MIN_FREE_BYTES = 4 << 20
_DATABASE_GROWTH = 1 << 20
_WAL_BYTES = 5 << 20  # SQLite lets its write-ahead log grow a little beyond 4 MB.
_FULL = ("No space left on device", "Disk quota exceeded", "database or disk is full")
# By name, so that no client library is imported only to ask: botocore's, httpx's, requests' and urllib3's.
_TRANSIENT = {"ConnectionError", "HTTPClientError", "TransportError", "TimeoutError", "MaxRetryError", "TransientError"}
_TRANSIENT_ERRNOS = (errno.EBUSY, errno.ESTALE, errno.EREMOTEIO if hasattr(errno, "EREMOTEIO") else errno.EIO)

_limit_reached = threading.Event()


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
    """Put a full disk, a file-size limit and a failed verification in one line. Keep credentials out of errors."""
    try:
        yield
    except Exception as error:
        for link in _chain(error):
            if "File too large" in str(link) or _limit_reached.is_set():
                raise _too_large() from None
            if any(words in str(link) for words in _FULL):
                raise _full_disk(getattr(link, "filename2", None) or getattr(link, "filename", None)) from None
        if type(error).__name__ == "PrefectHTTPStatusError":  # The embedded server does not say why it fails.
            require_room()
        if isinstance(error, VerificationError):
            raise ServiceError(redact(str(error))) from None
        if isinstance(error, LostRankError):
            raise TransientError(str(error)) from None
        if all(redact(str(link)) == str(link) for link in _chain(error)):
            raise
        if isinstance(error, InputError) and not is_transient(error):
            raise InputError(redact(str(error))) from None
        raise (TransientError if is_transient(error) else ServiceError)(describe(error)) from None


@contextmanager
def private_api(package: str, purpose: str) -> Iterator[None]:
    """Guard the use of what `package` does not promise to keep."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        raise ServiceError(
            f"The installed {package} has changed what quantmill uses to {purpose} ({error}). Install the version "
            "that constraints.txt names."
        ) from error


def require_room() -> None:
    """Prefect's and MLflow's databases are in the home, and fail obscurely when they cannot grow."""
    usage = shutil.disk_usage(home())
    if usage.total and usage.free < _MIN_FREE_BYTES:  # Some network file systems report no size at all.
        raise _full_disk(home()) from None
    if (limit := _size_limit()) is not None:
        databases = [*home().glob("mlflow.db"), *home().glob("prefect/prefect.db")]
        if max((file.stat().st_size for file in databases), default=0) + _DATABASE_GROWTH > limit or limit < _WAL_BYTES:
            raise _too_large() from None


def watch_size_limit() -> None:
    """The signal is the only sure sign of a write beyond the limit: SQLite and numpy do not pass the errno on."""
    _limit_reached.clear()
    if sys.platform != "win32":
        signal.signal(signal.SIGXFSZ, lambda *_: _limit_reached.set())


def _size_limit() -> int | None:
    if sys.platform == "win32":
        return None
    import resource

    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    return None if limit == resource.RLIM_INFINITY else limit


def _too_large() -> ServiceError:
    if (limit := _size_limit()) is None:
        cause, remedy = "The file system takes no file this large", "Use another for QUANTMILL_HOME and output_dir"
    else:
        cause = f"The file-size limit of {limit / 1e6:.3g} MB is too low for this run"
        remedy = f"Raise it (ulimit -f) above {_WAL_BYTES / 1e6:.2g} MB, the float model and quantmill's databases"
    return ServiceError(
        f"{cause}. Nothing stored is harmed. {remedy}, and the same command goes on from the finished stages."
    )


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
