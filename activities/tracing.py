"""Spans, through OpenTelemetry's API alone. Only the program can have them exported."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING

from onceward.core.model.effects import Route

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer


@dataclass(slots=True)
class Span:
    trace_id: str | None = None
    outcome: str | None = None
    """For the traced code to set."""


def span(step: str, route: Route, effect_id: str) -> AbstractContextManager[Span]:
    tracer = _tracer()
    return _span(tracer, step, route, effect_id) if tracer else nullcontext(Span())


@contextmanager
def _span(tracer: "Tracer", step: str, route: Route, effect_id: str) -> Iterator[Span]:
    about = {"onceward.effect_id": effect_id, "onceward.effect_type": route.effect_type.name}
    # An exception's text can hold a credential.
    with tracer.start_as_current_span(
        f"onceward.{step}", attributes=about, record_exception=False, set_status_on_exception=False
    ) as started:
        context = started.get_span_context()
        yield (ours := Span(f"{context.trace_id:032x}" if context.is_valid else None))
        if ours.outcome:
            started.set_attribute("onceward.outcome", ours.outcome)


def _tracer() -> "Tracer | None":
    """A program that traces has imported OpenTelemetry, so it is no dependency of ours."""
    trace = sys.modules.get("opentelemetry.trace")
    if trace is None or isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        return None
    tracer: Tracer = trace.get_tracer("onceward")
    return tracer
