"""Sending our activities to a task queue on which they are sure to be served."""

from typing import Any

from temporalio import worker, workflow

from onceward.core import messages


class Routing(worker.Interceptor):
    """`at_home` is whether this worker takes activities from its own queue."""

    def __init__(self, at_home: bool) -> None:
        class Outbound(worker.WorkflowOutboundInterceptor):
            def start_activity(
                self, input: worker.StartActivityInput
            ) -> workflow.ActivityHandle[Any]:
                home = workflow.info().task_queue
                queue = input.task_queue or home
                # Nothing here can tell what kind of worker serves another queue.
                if input.activity in messages.ACTIVITIES and not (at_home and queue == home):
                    input.task_queue = messages.system_queue(queue)
                return super().start_activity(input)

        class Inbound(worker.WorkflowInboundInterceptor):
            def init(self, outbound: worker.WorkflowOutboundInterceptor) -> None:
                super().init(Outbound(outbound))

        self._inbound = Inbound

    def workflow_interceptor_class(
        self, input: worker.WorkflowInterceptorClassInput
    ) -> type[worker.WorkflowInboundInterceptor]:
        return self._inbound
