# Prometheus rules for a runner that is started with `swath run --watch --listen`.
groups:
  - name: swath
    rules:
      # The others need a runner that answers. This one fires for each job that has stopped reporting.
      - alert: SwathSilent
        expr: |
          absent(swath_last_success_timestamp_seconds)
          or (
            max by (swath_job) (max_over_time(swath_last_success_timestamp_seconds[1d]))
            unless on (swath_job) swath_last_success_timestamp_seconds
          )
        for: 5m
        labels: { severity: page }
        annotations:
          summary: "No runner reports on {{ or $labels.swath_job \"any job\" }}"

      - alert: SwathJobStale
        expr: |
          time() - max by (swath_job) (swath_last_success_timestamp_seconds)
          > 3 * max by (swath_job) (swath_interval_seconds) + 600
        for: 15m
        labels: { severity: page }
        annotations:
          summary: "{{ $labels.swath_job }} has missed three turns"

      - alert: SwathJobFailing
        expr: min by (swath_job) (swath_failing) == 1
        for: 10m
        labels: { severity: page }
        annotations:
          summary: "{{ $labels.swath_job }} keeps failing; `swath status` says why"

      - alert: SwathConflict
        expr: max by (swath_job) (swath_conflicts) > 0
        for: 5m
        labels: { severity: page }
        annotations:
          summary: "{{ $labels.swath_job }} has a conflict; `swath status` gives the commands that settle it"

      - alert: SwathBacklogStuck
        expr: swath_slices_pending > 0 and increase(swath_rows_read_total[30m]) == 0
        for: 30m
        labels: { severity: ticket }
        annotations:
          summary: "{{ $labels.swath_job }} has work, and is doing none"

      - alert: SwathUnresolvedGrowing
        expr: delta(swath_rows_unresolved[1h]) > 0
        for: 6h
        labels: { severity: ticket }
        annotations:
          summary: "More and more rows of {{ $labels.swath_job }} are unresolved; a feed may have stopped"
