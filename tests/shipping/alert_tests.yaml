# Unit tests of the alerts, for `promtool test rules`.
rule_files: [../../deploy/prometheus/alerts.yaml]
tests:
  - name: healthy replicas, with other builds in another namespace
    interval: 1m
    input_series:
      - { series: 'up{job="tokenport", instance="a"}', values: 1x90 }
      - { series: 'up{job="other"}', values: 0x90 }
      - { series: 'tokenport_requests_total{status="200"}', values: 0+1000x90 }
      - { series: 'tokenport_requests_total{status="422"}', values: 0+1000x90 }
      - { series: 'tokenport_requests_total{status="429"}', values: 0+10x90 }
      - { series: 'tokenport_requests_total{status="500"}', values: 0+10x90 }
      - { series: 'tokenport_request_duration_seconds_bucket{le="1.0"}', values: 0+995x90 }
      - { series: 'tokenport_request_duration_seconds_bucket{le="10.0"}', values: 0+1000x90 }
      - { series: 'tokenport_request_duration_seconds_bucket{le="+Inf"}', values: 0+1000x90 }
      - { series: tokenport_gpu_failures_total, values: 3x90 }
      - { series: 'tokenport_workers{instance="a"}', values: 2x90 }
      - { series: 'tokenport_workers{instance="b"}', values: 2x90 }
      - { series: 'tokenport_workers{namespace="staging"}', values: 2x90 }
      - { series: 'tokenport_build_info{instance="a", model="m", version="1", fingerprint="x"}', values: 1x90 }
      - { series: 'tokenport_build_info{instance="a", model="n", version="1", fingerprint="y"}', values: 1x90 }
      - { series: 'tokenport_build_info{instance="b", model="m", version="1", fingerprint="x"}', values: 1x90 }
      - { series: 'tokenport_build_info{instance="b", model="n", version="1", fingerprint="y"}', values: 1x90 }
      - { series: 'tokenport_build_info{namespace="staging", model="m", version="2", fingerprint="z"}', values: 1x90 }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 90m, exp_samples: [] }

  - name: one replica stops, then the other
    interval: 1m
    input_series:
      - { series: 'up{job="tokenport", instance="a"}', values: 0x30 }
      - { series: 'up{job="tokenport", instance="b"}', values: 1x19 0x10 }
    promql_expr_test:
      - { expr: &firing 'count by (alertname) (ALERTS{alertstate="firing"})', eval_time: 9m, exp_samples: [] }
      - expr: *firing
        eval_time: 21m
        exp_samples: [{ labels: '{alertname="TokenportReplicaDown"}', value: 1 }]
      - expr: *firing
        eval_time: 22m
        exp_samples:
          - { labels: '{alertname="TokenportReplicaDown"}', value: 1 }
          - { labels: '{alertname="TokenportDown"}', value: 1 }

  - name: errors, rejections, slow requests and a GPU failure
    interval: 1m
    input_series:
      - { series: 'up{job="tokenport"}', values: 1x30 }
      - { series: 'tokenport_requests_total{status="200"}', values: 0+95x30 }
      - { series: 'tokenport_requests_total{status="429"}', values: 0+3x30 }
      - { series: 'tokenport_requests_total{status="500"}', values: 0+2x30 }
      - { series: 'tokenport_request_duration_seconds_bucket{route="/v1/encode", le="1.0"}', values: 0+98x30 }
      - { series: 'tokenport_request_duration_seconds_bucket{route="/v1/encode", le="2.5"}', values: 0+100x30 }
      - { series: 'tokenport_request_duration_seconds_bucket{route="/v1/encode", le="+Inf"}', values: 0+100x30 }
      - { series: 'tokenport_gpu_failures_total{model="m", instance="a"}', values: 0x9 1x20 }
    promql_expr_test:
      - { expr: *firing, eval_time: 5m, exp_samples: [] }
    alert_rule_test:
      - alertname: TokenportServerErrors
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: { summary: 2% of requests get a 5xx. Check the logs. }
      - alertname: TokenportOverloaded
        eval_time: 11m
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations: { summary: 3% of requests get a 429. Add replicas or memory. }
      - alertname: TokenportSlowRequests
        eval_time: 11m
        exp_alerts:
          - exp_labels: { severity: warning, route: /v1/encode }
            exp_annotations:
              summary: The 99th percentile of /v1/encode is over 1 s. Check request sizes and CPU use.
      - alertname: TokenportGpuFailures
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning, model: m, instance: a }
            exp_annotations: { summary: Batches of m fell back to the CPU on a. Check its log. }
      - { alertname: TokenportGpuFailures, eval_time: 26m, exp_alerts: [] }

  - name: a rollout stalls
    interval: 1m
    input_series:
      - { series: 'up{job="tokenport"}', values: 1x60 }
      - { series: 'tokenport_workers{instance="a"}', values: 1x60 }
      - { series: 'tokenport_workers{instance="b"}', values: 1x60 }
      - { series: 'tokenport_build_info{instance="a", model="m", version="1", fingerprint="x"}', values: 1x60 }
      - { series: 'tokenport_build_info{instance="b", model="m", version="2", fingerprint="y"}', values: 1x60 }
      - { series: 'tokenport_build_info{instance="b", model="n", version="2", fingerprint="z"}', values: 1x60 }
    promql_expr_test:
      - { expr: *firing, eval_time: 14m, exp_samples: [] }
    alert_rule_test:
      - alertname: TokenportFingerprintDrift
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: critical, model: m }
            exp_annotations: { summary: Replicas can return different ids for m. Compare their /v1/models. }
      - alertname: TokenportModelMissing
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, model: "n" }
            exp_annotations: { summary: Only some replicas serve n. Compare their flags. }
      - { alertname: TokenportVersionDrift, eval_time: 59m, exp_alerts: [] }
      - alertname: TokenportVersionDrift
        eval_time: 60m
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations: { summary: Replicas run 2 versions of Tokenport. Check for a stalled rollout. }
