rule_files: [alerts.yml]
tests:
  - name: no runner at all
    alert_rule_test:
      - eval_time: 10m
        alertname: SwathSilent
        exp_alerts:
          - exp_labels: { severity: page }
            exp_annotations: { summary: No runner reports on any job }

  - name: one job stops reporting, and another stops succeeding
    interval: 1m
    input_series:
      - { series: 'swath_last_success_timestamp_seconds{swath_job="gone"}', values: 0+60x5 }
      - { series: 'swath_last_success_timestamp_seconds{swath_job="stuck"}', values: 0x60 }
      - { series: 'swath_last_success_timestamp_seconds{swath_job="well"}', values: 0+60x60 }
      - { series: 'swath_interval_seconds{swath_job="stuck"}', values: 60x60 }
      - { series: 'swath_interval_seconds{swath_job="well"}', values: 60x60 }
    alert_rule_test:
      - eval_time: 40m
        alertname: SwathSilent
        exp_alerts:
          - exp_labels: { severity: page, swath_job: gone }
            exp_annotations: { summary: No runner reports on gone }
      - eval_time: 40m
        alertname: SwathJobStale
        exp_alerts:
          - exp_labels: { severity: page, swath_job: stuck }
            exp_annotations: { summary: stuck has missed three turns }

  - name: one job has a conflict until it is settled
    interval: 1m
    input_series:
      - { series: 'swath_conflicts{swath_job="daily"}', values: 2x10 0x10 }
      - { series: 'swath_conflicts{swath_job="hourly"}', values: 0x20 }
    alert_rule_test:
      - eval_time: 8m
        alertname: SwathConflict
        exp_alerts:
          - exp_labels: { severity: page, swath_job: daily }
            exp_annotations: { summary: "daily has a conflict; `swath status` gives the commands that settle it" }
      - eval_time: 15m
        alertname: SwathConflict
        exp_alerts: []
