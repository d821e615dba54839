"""Exceptions for misuse and outages. What became of an effect is an `Outcome`, not an error."""

from collections.abc import Iterator
from contextlib import contextmanager


class OncewardError(Exception):
    """The root of every error that Onceward raises on purpose."""


class InvalidEffect(OncewardError):
    """A request was refused before anything was stored or sent.

    Not a `ValueError`: pydantic would wrap that, and the field's name would be buried.
    """

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        # The name may be the caller's own invention, so it is made safe to print and to encode.
        self.field = field[:200] if field.isprintable() else ascii(field[:200])
        self.problem = problem

    def within(self, parent: str) -> "InvalidEffect":
        return type(self)(f"{parent}.{self.field}", self.problem)

    def __str__(self) -> str:
        return f"{self.field}: {self.problem}"


class TooLarge(InvalidEffect):
    """A request is past a stated limit."""


class ConfigError(OncewardError):
    """A declaration or a setting is wrong."""


class WrongLedger(ConfigError):
    """The process must stop: its queue has another ledger, or its own is newer or has moved."""


class LedgerUnavailable(OncewardError):
    """The ledger did not confirm a read or a commit. Asking again is safe."""


class SendsHeld(LedgerUnavailable):
    """A safety check can't run now, so nothing is sent. Asking again is safe."""


class CodecFailed(SendsHeld):
    """The payload codec raised or hung, or the process lacks one."""


class NewerRelease(LedgerUnavailable):
    """The ledger holds something that this release can't read whole."""


class UnknownEffect(OncewardError):
    """The ledger has no such effect."""


class Forbidden(OncewardError):
    """It is outside the limits of the token."""


class ActionRefused(OncewardError):
    """An operator's action is not legal now, or rests on a version that is no longer current."""


class WorkflowGone(ActionRefused):
    """It would send an effect for a workflow that has gone on without it."""


@contextmanager
def within(parent: str | None) -> Iterator[None]:
    """Name a refused field by its place in a batch."""
    try:
        yield
    except InvalidEffect as error:
        raise (error.within(parent) if parent else error) from None


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Around imports that the base install lacks, or has only in a version of the user's own."""
    try:
        yield
    except ImportError as error:
        missing = (error.name or "a package").partition(".")[0]
        raise ConfigError(
            f"{missing} is missing or too old: pip install 'onceward[{extra}]'"
        ) from None
