"""The exceptions that users are meant to see, and helpers for their messages."""

from collections.abc import Iterable
from difflib import get_close_matches

_MOST_LISTED = 12
_LONGEST_QUOTE = 500
# Only CUDA's allocator has an exception of its own.
_NO_MEMORY = ("can't allocate memory", "out of memory", "failed to allocate memory", "bad_alloc", "status_alloc_failed")


class InputError(ValueError):
    """Bad input or config. The message names the cause and the remedy; the command line exits 2."""


class LostRankError(ConnectionError):
    """A process of data-parallel training has gone. As a lost connection, it makes a task retry."""


def first_line(error: BaseException) -> str:
    """Return another library's complaint in a form to quote: one line, with no full stop."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:_LONGEST_QUOTE].rstrip(".")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in _NO_MEMORY)


def suggest(given: str, known: Iterable[str]) -> str:
    """Return a sentence that names what the user probably meant, or else the choices."""
    names = list(dict.fromkeys(known))
    by_lowercase = {name.lower(): name for name in names}
    near = [by_lowercase[match] for match in get_close_matches(given.lower(), by_lowercase)]
    if near:
        return f"Did you mean {' or '.join(near)}?"
    more = ", ..." if len(names) > _MOST_LISTED else ""
    return f"Choose from: {', '.join(names[:_MOST_LISTED])}{more}."


def require_choice(key: str, given: str, known: Iterable[str]) -> None:
    names = list(known)
    if given not in names:
        raise InputError(f"{key} cannot be '{given}'. {suggest(given, names)}")


def require_positive(key: str, given: float) -> None:
    if not 0 < given < float("inf"):
        raise InputError(f"{key} is {given}. Give a number above 0.")
