# Example Prometheus rules, for the service's /metrics and for a worker's own Temporal metrics.
# Every process reports the same gauges, hence `max`. Temporal's `counters_total_suffix` option adds
# a second `_total` to a counter, hence the patterns.
groups:
  - name: onceward
    rules:
      - alert: OncewardLedgerDown
        expr: min(onceward_ledger_up) == 0 or absent(onceward_ledger_up == 1)
        for: 2m
        labels: {severity: page}
        annotations:
          summary: The ledger is unreachable or read-only, or no worker runs, so nothing is accepted or sent.
      - alert: OncewardRestoreDetected
        expr: max(onceward_restore{declared_by="itself"}) > 0
        labels: {severity: page}
        annotations:
          summary: The ledger has lost commits and declared a restore. Follow "A restore declared itself" in the runbook.
      - alert: OncewardJobFailing
        expr: max by (job_name) (onceward_job_failures) > 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: The background job "{{ $labels.job_name }}" keeps failing. Run `onceward doctor`, and read the log.
      - alert: OncewardBreakerOpen
        expr: max by (destination) (onceward_breaker_open) > 0
        for: 5m
        labels: {severity: page}
        annotations:
          summary: Sends to {{ $labels.destination }} are held. Run `onceward doctor`, and check the provider and the credentials.
      - alert: OncewardOpenFinding
        expr: max(onceward_needs_person{reason="finding"}) > 0
        labels: {severity: page}
        annotations:
          summary: A duplicate, a contradiction or an orphan was found. Run `onceward list --attention finding`.
      - alert: OncewardParked
        expr: max by (reason) (onceward_needs_person{reason=~"parked|resends_spent|release|unowned|blind|result|lookalike|renamed"}) > 0
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "{{ $value }} effects wait for a person ({{ $labels.reason }})."
      - alert: OncewardOldDoubt
        expr: max(onceward_oldest_doubt_seconds) > 900
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: A send has been in doubt for over 15 minutes. Keep this above your longest settle_within.
      - alert: OncewardReconcilerStalled
        expr: time() - max(onceward_reconciler_last_pass_timestamp_seconds) > 120
        for: 3m
        labels: {severity: page}
        annotations:
          summary: The reconciler has stopped. Check Temporal and the workers with `onceward doctor`.
      - alert: OncewardProbesFailing
        expr: >-
          sum by (destination) (rate({__name__=~"onceward_probe_errors_total(_total)?"}[10m]))
          / sum by (destination) (rate({__name__=~"onceward_probes_total(_total)?"}[10m])) > 0.5
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: Most probes of {{ $labels.destination }} fail, so its doubts stay open.
      - alert: OncewardEffectsFailing
        expr: >-
          sum by (type) (rate({__name__=~"onceward_outcomes_total(_total)?", outcome="failed"}[10m]))
          / sum by (type) (rate({__name__=~"onceward_outcomes_total(_total)?", outcome=~"committed|failed"}[10m])) > 0.1
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: Over a tenth of {{ $labels.type }} effects fail.
      - alert: OncewardSlowCommits
        expr: >-
          sum(rate({__name__=~"onceward_slow_commits_total(_total)?"}[5m]))
          / sum(rate(onceward_commit_seconds_count[5m])) > 0.01
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: Over 1% of ledger commits take over 0.5 s, which uses up the deadlines of sends.
