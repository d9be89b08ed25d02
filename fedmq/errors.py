"""Errors that users see as one sentence, without a traceback."""

import difflib
from collections.abc import Iterable


class FedmqError(Exception):
    """Something failed. The message names the cause and, where there is one, the mend."""

    exit_status = 1


class InputError(FedmqError):
    """A setting, name or file that the user gave cannot be used."""

    exit_status = 2


def unknown_name(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that is not in `known`, with the nearest one or the whole list."""
    choices = sorted(known)
    if nearest := difflib.get_close_matches(name.lower(), choices, n=1):
        return InputError(f"Unknown {kind} {name!r}; did you mean {nearest[0]!r}?")
    return InputError(f"Unknown {kind} {name!r}; choose from {', '.join(choices) or 'none'}.")
