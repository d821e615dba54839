"""Onceward stops irreversible actions from happening twice or getting lost."""

# Loaded on first use: Temporal, SQLAlchemy and httpx together take seconds to import.
# `__init__.pyi` has the same names, for editors and type checkers.
_HOMES = {
    "client": "AsyncOncewardClient OncewardClient ServiceError",
    "core.errors": "ConfigError InvalidEffect LedgerUnavailable OncewardError",
    "core.model.alerts": "Alert",
    "core.model.answers": "Absent Ambiguous Exists Indeterminate Match NotSent Ok Present Rejected",
    "core.model.callers": "Authority",
    "core.model.effects": "Caseless Effect Exact Identity Wording effect_id",
    "core.model.declaration": "Progress",
    "core.model.limits": "Approval Budget RateCap",
    "core.model.outcomes": "Outcome Receipt",
    "core.model.states": "OutcomeKind State",
    "destinations.base": "Destination Outbound current",
    "destinations.forge": "GiteaComments GiteaIssues GitHubComments GitHubIssues",
    "destinations.function": "FunctionDestination",
    "destinations.http": "HttpDestination Idempotency Listing",
    "destinations.smtp": "Smtp",
    "destinations.stripe": "StripeRefunds",
    "guarded.decorator": "once",
    "outbox": "accept",
    "workflows.sagas": "status withdraw",
    "remote": "execute_effect",
    "worker.plugin": "Onceward",
    "workflows.batches": "perform_many",
    "workflows.errors": (
        "EffectConflict EffectDenied EffectError EffectFailed EffectPending EffectUnknown"
    ),
    "workflows.perform": "perform try_perform",
}
__all__ = sorted(name for names in _HOMES.values() for name in names.split())


def __getattr__(name: str) -> object:
    for home, names in _HOMES.items():
        if name in names.split():
            # Not `import_module`, which in Temporal's sandbox would load a second copy.
            return getattr(__import__(f"onceward.{home}", fromlist=[name]), name)
    raise AttributeError(f"module 'onceward' has no attribute {name!r}")
