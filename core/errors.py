"""Exceptions for misuse and outages. What became of an effect is an `Outcome`, not an error."""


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


class LedgerUnavailable(OncewardError):
    """The ledger did not confirm a read or a commit. Asking again is safe."""


class UnknownEffect(OncewardError):
    """The ledger has no such effect."""


class ActionRefused(OncewardError):
    """An operator's action is not legal now, or rests on a version that is no longer current."""
