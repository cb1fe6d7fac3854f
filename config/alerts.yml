# Prometheus rules for the file that [metrics] writes. See docs/metrics.md.
groups:
  - name: lameduck
    rules:
      - alert: LameduckUnprotected
        expr: lameduck_protected == 0 or lameduck_agent_up == 0
        # The guard starts only when the boot has finished.
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} may shut down undrained; run `lameduck doctor` on it"

      - alert: LameduckPartFailing
        expr: lameduck_part_healthy == 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "lameduck's {{ $labels.part }} is failing on {{ $labels.instance }}"

      - alert: LameduckDrainFailed
        expr: lameduck_run_state{state=~"failed|timed_out"} == 1
        labels:
          severity: warning
        annotations:
          summary: "The last drain of {{ $labels.instance }} ended as {{ $labels.state }}"
