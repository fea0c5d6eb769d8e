# Replicas are compared within a job, and within a Kubernetes namespace if they have one.
groups:
  - name: tokenport
    rules:
      - alert: TokenportDown
        expr: absent(up{job="tokenport"} == 1)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No Tokenport replica can be scraped.

      - alert: TokenportReplicaDown
        expr: up{job="tokenport"} == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped. Check its log."

      - alert: TokenportServerErrors
        expr: |
          sum by (namespace, job) (rate(tokenport_requests_total{status=~"5.."}[5m]))
            / sum by (namespace, job) (rate(tokenport_requests_total[5m])) > 0.01
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests get a 5xx. Check the logs."

      - alert: TokenportOverloaded
        expr: |
          sum by (namespace, job) (rate(tokenport_requests_total{status="429"}[5m]))
            / sum by (namespace, job) (rate(tokenport_requests_total[5m])) > 0.01
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests get a 429. Add replicas or memory."

      - alert: TokenportSlowRequests
        expr: |
          histogram_quantile(0.99,
            sum by (namespace, job, route, le) (rate(tokenport_request_duration_seconds_bucket[5m]))
          ) > 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The 99th percentile of {{ $labels.route }} is over 1 s. Check request sizes and CPU use.

      - alert: TokenportGpuFailures
        expr: increase(tokenport_gpu_failures_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: Batches of {{ $labels.model }} fell back to the CPU on {{ $labels.instance }}. Check its log.

      - alert: TokenportFingerprintDrift
        expr: |
          count by (namespace, job, model) (
            group by (namespace, job, model, fingerprint) (tokenport_build_info)
          ) > 1
        for: 15m
        labels: { severity: critical }
        annotations:
          summary: Replicas can return different ids for {{ $labels.model }}. Compare their /v1/models.

      - alert: TokenportModelMissing
        expr: |
          count by (namespace, job, model) (tokenport_build_info)
            < on (namespace, job) group_left () count by (namespace, job) (tokenport_workers)
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Only some replicas serve {{ $labels.model }}. Compare their flags.

      - alert: TokenportVersionDrift
        expr: |
          count by (namespace, job) (group by (namespace, job, version) (tokenport_build_info)) > 1
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: Replicas run {{ $value }} versions of Tokenport. Check for a stalled rollout.
