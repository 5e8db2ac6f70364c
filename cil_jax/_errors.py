"""The failures that end a command with one message and no traceback."""

import difflib
from collections.abc import Iterable, Sequence


class Stop(Exception):
    """A failure whose message says all that the user needs."""

    exit_status = 1


class InputError(Stop, ValueError):
    """The user's input is wrong. The message quotes the bad value and names the cure."""

    exit_status = 2


class GateFailed(Stop):
    """A release gate failed."""

    exit_status = 3


class Preempted(Stop):
    """The run saved and stopped on a signal. The same command resumes it."""

    exit_status = 75


def some_of(names: Iterable[object], most: int = 8) -> str:
    """Quotes the first few names and counts the rest."""
    quoted = [repr(str(name)) for name in names]
    return ", ".join(quoted[:most]) + (f" and {len(quoted) - most} more" if quoted[most:] else "")


def did_you_mean(typed: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest known name, or lists them if none is close."""
    known = list(known)
    close = difflib.get_close_matches(typed, known, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from {some_of(known, 12)}."


def require(key: str, value: object, accepted: bool, wanted: str) -> None:
    """Raises InputError unless a config's value is `accepted`.

    Args:
        key: Its dotted name.
        value: What the config has.
        accepted: Whether that can work.
        wanted: Completes the sentence "Give ...".
    """
    if not accepted:
        raise InputError(f"{key} can't be {value!r}. Give {wanted}.")


def require_one_of(key: str, value: object, choices: Sequence[object]) -> None:
    require(key, value, value in choices, "one of " + ", ".join(map(str, choices)))
