"""Onceward stops irreversible actions from happening twice or getting lost."""

from importlib import import_module
from typing import TYPE_CHECKING

from onceward.core.answers import (
    Absent,
    Ambiguous,
    Indeterminate,
    Match,
    NotSent,
    Ok,
    Present,
    Rejected,
)
from onceward.core.callers import Authority
from onceward.core.effects import Effect, Identity, RateCap, Wording, effect_id
from onceward.core.errors import ConfigError, InvalidEffect, LedgerUnavailable, OncewardError
from onceward.core.outcome import Outcome, Receipt
from onceward.core.states import OutcomeKind, State

if TYPE_CHECKING:
    from onceward.client import AsyncOncewardClient, OncewardClient, ServiceError
    from onceward.destinations.base import Destination, Outbound
    from onceward.destinations.forge import GiteaComments, GiteaIssues, GitHubComments, GitHubIssues
    from onceward.destinations.function import FunctionDestination
    from onceward.destinations.http import HttpDestination, Idempotency
    from onceward.destinations.paging import Listing
    from onceward.destinations.smtp import Smtp
    from onceward.destinations.stripe import StripeRefunds
    from onceward.plugin import Onceward, execute_effect
    from onceward.workflows.batches import perform_many
    from onceward.workflows.errors import (
        EffectConflict,
        EffectDenied,
        EffectError,
        EffectFailed,
        EffectPending,
        EffectUnknown,
    )
    from onceward.workflows.perform import perform, try_perform

# Loaded on first use: Temporal, SQLAlchemy and httpx together take seconds to import.
_LAZY = {
    "client": ("AsyncOncewardClient", "OncewardClient", "ServiceError"),
    "destinations.base": ("Destination", "Outbound"),
    "destinations.forge": ("GitHubComments", "GitHubIssues", "GiteaComments", "GiteaIssues"),
    "destinations.function": ("FunctionDestination",),
    "destinations.http": ("HttpDestination", "Idempotency"),
    "destinations.paging": ("Listing",),
    "destinations.smtp": ("Smtp",),
    "destinations.stripe": ("StripeRefunds",),
    "plugin": ("Onceward", "execute_effect"),
    "workflows.batches": ("perform_many",),
    "workflows.errors": (
        "EffectConflict",
        "EffectDenied",
        "EffectError",
        "EffectFailed",
        "EffectPending",
        "EffectUnknown",
    ),
    "workflows.perform": ("perform", "try_perform"),
}

__all__ = [
    "Absent",
    "Ambiguous",
    "AsyncOncewardClient",
    "Authority",
    "ConfigError",
    "Destination",
    "Effect",
    "EffectConflict",
    "EffectDenied",
    "EffectError",
    "EffectFailed",
    "EffectPending",
    "EffectUnknown",
    "FunctionDestination",
    "GitHubComments",
    "GitHubIssues",
    "GiteaComments",
    "GiteaIssues",
    "HttpDestination",
    "Idempotency",
    "Identity",
    "Indeterminate",
    "InvalidEffect",
    "LedgerUnavailable",
    "Listing",
    "Match",
    "NotSent",
    "Ok",
    "Onceward",
    "OncewardClient",
    "OncewardError",
    "Outbound",
    "Outcome",
    "OutcomeKind",
    "Present",
    "RateCap",
    "Receipt",
    "Rejected",
    "ServiceError",
    "Smtp",
    "State",
    "StripeRefunds",
    "Wording",
    "effect_id",
    "execute_effect",
    "perform",
    "perform_many",
    "try_perform",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _LAZY.items():
            if name in names:
                return getattr(import_module(f"onceward.{module}"), name)
        raise AttributeError(f"module 'onceward' has no attribute {name!r}")
