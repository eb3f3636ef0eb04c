# A Prometheus rule file as it stands. The chart narrows job="sayso" to its release.
groups:
  - name: sayso
    rules:
      - alert: SaysoNoReadyReplica
        # Unless the cluster has scaled to zero and nobody is asking.
        expr: >-
          absent(sayso_model_info{job="sayso"})
          unless on () max(sayso_replicas_wanted{job="sayso"}) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica of {{ $labels.job }} is ready, or Prometheus cannot scrape it.
      - alert: SaysoErrors
        expr: >-
          sum by (namespace, job, model) (rate(sayso_requests_total{job="sayso", route=~"/v1/.*", status=~"5.."}[5m]))
          / sum by (namespace, job, model) (rate(sayso_requests_total{job="sayso", route=~"/v1/.*"}[5m]))
          > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.job }} get a 5xx."
      - alert: SaysoSlow
        expr: >-
          histogram_quantile(0.99, sum by (namespace, job, model, le)
          (rate(sayso_request_seconds_bucket{job="sayso", route=~"/v1/.*"}[5m])))
          > 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The p99 of {{ $labels.job }} is {{ $value | humanizeDuration }}.
      - alert: SaysoTooLong
        expr: >-
          sum by (namespace, job, model) (rate(sayso_requests_total{job="sayso", error="max_tokens_exceeded"}[10m]))
          / sum by (namespace, job, model) (rate(sayso_requests_total{job="sayso", route=~"/v1/.*"}[10m]))
          > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.job }} are refused as too long."
      - alert: SaysoHitRateCollapsed
        # Against its own past, since the usual rate depends on the traffic. Under half of a rate that was over 20%.
        expr: >-
          job:sayso_hit_rate:rate10m{job="sayso"}
          < 0.5 * (avg_over_time((job:sayso_hit_rate:rate10m{job="sayso"} >= 0)[6h:5m] offset 30m) > 0.2)
          and on (namespace, job, model)
          sum by (namespace, job, model) (rate(sayso_computed_tokens_total{job="sayso"}[10m])) > 100
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The hit rate of {{ $labels.job }} has fallen to {{ $value | humanizePercentage }}.
      - alert: SaysoAtMaximum
        expr: >-
          max by (namespace, job, model) (avg_over_time(sayso_replicas_wanted{job="sayso"}[2m]))
          > max by (namespace, job, model) (sayso_replicas_max{job="sayso"}) + 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The load on {{ $labels.job }} calls for more replicas than its maximum.
      - alert: SaysoReplicasMissing
        expr: >-
          count by (namespace, job, model) (sayso_model_info{job="sayso"})
          < max by (namespace, job, model) (sayso_replicas_max{job="sayso"})
          < max by (namespace, job, model) (avg_over_time(sayso_replicas_wanted{job="sayso"}[2m])) - 0.5
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: The load on {{ $labels.job }} calls for more than its {{ $value }} ready replicas, and none has come.
      - alert: SaysoModelDown
        # For one model of a catalog, while another is ready. Without any, SaysoNoReadyReplica fires.
        expr: >-
          (max by (namespace, job, model) (sayso_replicas_wanted{job="sayso"}) > 0
          or sum by (namespace, job, model) (rate(sayso_requests_total{job="sayso", route=~"/v1/.*", model!="none", status="503"}[5m])) > 0)
          unless on (namespace, job, model) sayso_model_info{job="sayso"}
          and on (namespace, job) sayso_model_info{job="sayso"}
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica of the model {{ $labels.model }} in {{ $labels.job }} is ready.
      - alert: SaysoDrift
        expr: avg by (namespace, job, model, fit) (sayso_fit_drift{job="sayso"}) > 0.15
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the answers of {{ $labels.fit }} on {{ $labels.model }} have moved from its suite's mix."
      - alert: SaysoChangeRefused
        expr: max by (namespace, job, model, of) (sayso_change_refused{job="sayso"}) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: New {{ $labels.of }} of {{ $labels.job }} are refused, and the old ones are in use.
      - record: job:sayso_hit_rate:rate10m
        # A counter appears with its first token, so nothing cached means no series.
        expr: >-
          1 - sum by (namespace, job, model) (rate(sayso_computed_tokens_total{job="sayso"}[10m]))
          / sum by (namespace, job, model) (
          rate(sayso_computed_tokens_total{job="sayso"}[10m])
          or label_replace(rate(sayso_cached_tokens_total{job="sayso"}[10m]), "cached", "yes", "", ""))
