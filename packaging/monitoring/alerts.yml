# For a scrape job called streamguard.
groups:
  - name: streamguard
    rules:
      - alert: StreamguardDown
        expr: up{job="streamguard"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "The daemon is down: its ports are shut or unguarded."
      - alert: StreamguardPortNotGuarded
        expr: streamguard_ports{state=~"bypassed|failed"} > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Traffic to port {{ $labels.port }} goes round the guard."
      - alert: StreamguardGateDown
        expr: streamguard_gate_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "The gate is not attached: a new container is open until it is found."
      - alert: StreamguardApiServerAway
        expr: streamguard_kubernetes_up == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The API server is out of reach: new pods stay shut."
      - alert: StreamguardServerNotFound
        expr: streamguard_ports{state=~"no_server|waiting"} > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "No server has been found for port {{ $labels.port }}."
      - alert: StreamguardVerdictDown
        expr: streamguard_verdict_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "The guard model is out of reach."
      - alert: StreamguardVerdictSlow
        expr: histogram_quantile(0.99, rate(streamguard_verdict_seconds_bucket[5m])) > 0.5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The guard model takes over 500 ms."
      - alert: StreamguardRecordsDropped
        expr: increase(streamguard_audit_dropped_total[10m]) + increase(streamguard_syslog_dropped_total[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "Audit records are being dropped."
      - alert: StreamguardManyRefusals
        expr: sum by (instance) (rate(streamguard_replies_total{outcome!="completed"}[10m])) / sum by (instance) (rate(streamguard_replies_total[10m])) > 0.2
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Over a fifth of the replies do not complete."
