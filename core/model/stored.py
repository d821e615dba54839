"""The base of everything that the ledger keeps as JSON."""

from msgspec import Struct

FORMAT = 5
"""Raise it, with a migration, when a record changes shape. Older records are folded again."""


# They are trees, so the cycle collector need not walk them.
class Stored(Struct, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """Reading fails on a field that a newer release added, so that no rewrite can drop it."""


class Frozen(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """`Stored`, for what never changes once it is made."""
