import httpx
from prometheus_client.parser import text_string_to_metric_families
from temporalio.runtime import PrometheusConfig, Runtime, TelemetryConfig

from onceward.local.processes import free_port


class Exporter:
    """A runtime with Temporal's own Prometheus endpoint."""

    def __init__(self, **options):
        self.address = f"127.0.0.1:{free_port()}"
        metrics = PrometheusConfig(self.address, **options)
        self.runtime = Runtime(telemetry=TelemetryConfig(metrics=metrics, global_tags={"env": "t"}))

    def text(self):
        return httpx.get(f"http://{self.address}/metrics", trust_env=False).text

    def value(self, name, **labels):
        found = [
            sample.value
            for family in text_string_to_metric_families(self.text())
            for sample in family.samples
            if sample.name == f"onceward_{name}" and labels.items() <= sample.labels.items()
        ]
        assert len(found) <= 1
        return found[0] if found else None
