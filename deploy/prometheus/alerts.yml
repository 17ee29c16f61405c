# Severity `page` is urgent; `ticket` is not. Values are annotations, because a label that changes
# would start a new alert. Links start with the external label `grafana_url` (see prometheus.yml).
# deploy/grafana/generate.py puts each alert's entry of docs/runbook.md in the panel that its
# `runbook` link names, so a new alert needs an unused `viewPanel` number.
# A device alert's `for` must be shorter than metrics.hold, or brief incidents would not fire.
# A device alert has its device's labels. The alerts of one group have `group`, if the config has `groups`.
groups:
  - name: sensorcast-devices
    rules:
      - alert: DeviceAnomalous
        expr: device:sensorcast_incident:max1m{kind="anomaly"}
        for: 45s
        labels: {severity: page, scope: device}
        annotations:
          summary: "{{ $labels.device }} is anomalous in {{ $labels.channel }}"
          # The query omits `channel`, which differs after the device has moved to another worker.
          description: >-
            {{ $query := "max by (channel) (last_over_time(sensorcast_incident_%s{pipeline=%q, group=%q, device=%q, kind='anomaly'%s}[2m]))" -}}
            {{ range printf $query "value" $labels.pipeline $labels.group $labels.device "" | query | sortByLabel "channel" -}}
            {{ $channel := printf ", channel=%q" .Labels.channel -}}
            {{ .Labels.channel }} read {{ printf "%.6g" .Value }}
            {{- range printf $query "expected" $labels.pipeline $labels.group $labels.device $channel | query }}, expected {{ printf "%.6g" .Value }}{{ end }}
            {{- range printf $query "score" $labels.pipeline $labels.group $labels.device $channel | query }}, with a score of {{ printf "%.2f" .Value }}{{ end }}.
            {{ end }}A score of 1 or more is anomalous.
          dashboard: &device-dashboard '{{ or $externalLabels.grafana_url "http://localhost:3000" }}/d/sensorcast-device?var-pipeline={{ urlquery $labels.pipeline }}{{ with $labels.group }}&var-group={{ urlquery . }}{{ end }}&var-device={{ urlquery $labels.device }}'
          runbook: '{{ or $externalLabels.grafana_url "http://localhost:3000" }}/d/sensorcast-runbook?viewPanel=1'

      - alert: DeviceSilent
        expr: device:sensorcast_incident:max1m{kind="silence"}
        # The silence incidents of one input open at different times; FleetIncident must fire first.
        for: 2m
        labels: {severity: page, scope: device}
        annotations:
          summary: "{{ $labels.device }} is silent"
          description: It has sent no reading for longer than detection.silence.
          dashboard: *device-dashboard
          runbook: '{{ or $externalLabels.grafana_url "http://localhost:3000" }}/d/sensorcast-runbook?viewPanel=2'

      - alert: SensorFault
        expr: device:sensorcast_incident:max1m{kind="sensor_fault"}
        for: 45s
        labels: {severity: ticket, scope: device}
        annotations:
          summary: "The {{ $labels.channel }} sensor of {{ $labels.device }} is faulty"
          description: Its readings are null, of bad quality, sentinels or outside the channel's range.
          dashboard: *device-dashboard
          runbook: '{{ or $externalLabels.grafana_url "http://localhost:3000" }}/d/sensorcast-runbook?viewPanel=3'

      - alert: TimeFault
        expr: device:sensorcast_incident:max1m{kind="time_fault"}
        for: 45s
        labels: {severity: ticket, scope: device}
        annotations:
          summary: "{{ $labels.device }} has a wrong clock or sends late readings"
          description: Its readings are not scored, or are scored at shifted times. The alerts topic has the cause.
          dashboard: *device-dashboard
          runbook: '{{ or $externalLabels.grafana_url "http://localhost:3000" }}/d/sensorcast-runbook?viewPanel=4'

      - alert: DeviceUnscored
        expr: device:sensorcast_incident:max1m{kind="unscored"}
        for: 45s
        labels: {severity: page, scope: device}
        annotations:
          summary: "No worker has capacity for {{ $labels.device }}"
          description: Its readings remain in Kafka, and are not scored.
          dashboard: *device-dashboard
          runbook: '{{ or $externalLabels.grafana_url "http://localhost:3000" }}/d/sensorcast-runbook?viewPanel=5'

      - alert: DeviceRejected
        expr: |
          max without (job, instance, namespace, service, endpoint, node, pod, container) (
            topk by (pipeline, device, reason) (1, max_over_time(sensorcast_device_rejections[1m]))
          )
        for: 45s
        labels: {severity: ticket, scope: device}
        annotations:
          summary: "Messages of {{ $labels.device }} are rejected as {{ $labels.reason }}"
          description: Their readings are not scored. The dead-letter topic has the messages.
          dashboard: *device-dashboard
          runbook: '{{ or $externalLabels.grafana_url "http://localhost:3000" }}/d/sensorcast-runbook?viewPanel=6'

      - alert: LimitForecast
        expr: device:sensorcast_incident:max1m{kind="forecast_limit"}
        for: 45s
        labels: {severity: page, scope: device}
        annotations:
          summary: "{{ $labels.channel }} of {{ $labels.device }} is heading past its limit"
          description: >-
            The forecast crosses one of the channel's limits within the horizon
            {{- range printf "max(last_over_time(sensorcast_incident_expected{pipeline=%q, group=%q, device=%q, channel=%q, kind='forecast_limit'}[2m]))" $labels.pipeline $labels.group $labels.device $labels.channel | query }}, at {{ printf "%.6g" .Value }}{{ end }}.
          dashboard: *device-dashboard
          runbook: '{{ or $externalLabels.grafana_url "http://localhost:3000" }}/d/sensorcast-runbook?viewPanel=7'

  - name: sensorcast-fleet
    rules:
      # At least 3 devices, and either 50% of the group, or at least 20 devices and 1% of the group.
      # The latter counts recent incidents only: old ones accumulate in a large fleet, and would
      # inhibit all new device alerts permanently.
      - alert: FleetIncident
        expr: |
          pipeline_kind:sensorcast_incidents:max3m >= 3
          and (
            pipeline_kind:sensorcast_incidents:ratio3m >= 0.5
            or (
              (pipeline_kind:sensorcast_incidents:recent3m >= 20)
              / on (pipeline, group) group_left () max_over_time(pipeline:sensorcast_devices:sum[3m])
            ) >= 0.01
          )
        for: 15s
        labels: {severity: page}
        annotations:
          summary: "{{ $value }} devices of {{ $labels.pipeline }}{{ with $labels.group }}/{{ . }}{{ end }} have an incident of kind {{ $labels.kind }}"
          description: This many simultaneous incidents indicate a common cause. Their device alerts are inhibited.
          dashboard: &fleet-dashboard '{{ or $externalLabels.grafana_url "http://localhost:3000" }}/d/sensorcast-fleet?var-pipeline={{ urlquery $labels.pipeline }}{{ with $labels.group }}&var-group={{ urlquery . }}{{ end }}'
          runbook: '{{ or $externalLabels.grafana_url "http://localhost:3000" }}/d/sensorcast-runbook?viewPanel=8'

      - alert: ReadingsMasked
        expr: |
          sum by (pipeline) (rate(sensorcast_readings_total{outcome=~"not_a_number|sensor_fault"}[10m]))
          / sum by (pipeline) (rate(sensorcast_readings_total[10m])) > 0.1
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the readings of {{ $labels.pipeline }} are masked"
          description: They are null, unparsable, of bad quality or out of range, and are not scored.
          dashboard: *fleet-dashboard
          runbook: '{{ or $externalLabels.grafana_url "http://localhost:3000" }}/d/sensorcast-runbook?viewPanel=9'

      - alert: DeadLetters
        expr: |
          sum by (pipeline, reason) (rate(sensorcast_dead_letters_total[10m]))
          > on (pipeline) group_left () 0.01 * sum by (pipeline) (rate(sensorcast_rows_total[10m]))
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.pipeline }} is rejecting messages as {{ $labels.reason }}"
          description: There is more than one such dead letter per 100 rows. Their readings are not scored.
          dashboard: *fleet-dashboard
          runbook: '{{ or $externalLabels.grafana_url "http://localhost:3000" }}/d/sensorcast-runbook?viewPanel=10'

      - alert: IncidentsUnlisted
        expr: sum by (pipeline, group, kind) (sensorcast_incidents_unlisted) > 0
        for: 45s
        labels: {severity: page, scope: device}
        annotations:
          summary: "{{ $value }} incidents of kind {{ $labels.kind }} have no alert of their own"
          description: A worker has more incidents than its series limit. The alerts topic contains all of them.
          dashboard: *fleet-dashboard
          runbook: '{{ or $externalLabels.grafana_url "http://localhost:3000" }}/d/sensorcast-runbook?viewPanel=11'

  - name: sensorcast-model
    rules:
      - alert: ForecastWorseThanNaive
        expr: |
          pipeline:sensorcast_forecast_skill:ratio6h < -0.1
          and on (pipeline, group)
          sum by (pipeline, group) (increase(sensorcast_forecast_targets_total[6h])) > 100
        for: 1h
        labels: {severity: ticket, scope: model}
        annotations:
          summary: "Forecasts of {{ $labels.pipeline }}{{ with $labels.group }}/{{ . }}{{ end }} are worse than repeating the last value"
          description: Their error over six hours is more than 10% above that of the last-value forecast.
          dashboard: &model-dashboard '{{ or $externalLabels.grafana_url "http://localhost:3000" }}/d/sensorcast-model?var-pipeline={{ urlquery $labels.pipeline }}{{ with $labels.group }}&var-group={{ urlquery . }}{{ end }}'
          runbook: '{{ or $externalLabels.grafana_url "http://localhost:3000" }}/d/sensorcast-runbook?viewPanel=12'

      - alert: Drift
        expr: count by (pipeline, group) (max by (pipeline, group, channel) (sensorcast_drifting) == 1)
        for: 30m
        labels: {severity: ticket, scope: model}
        annotations:
          summary: "Channels of {{ $labels.pipeline }}{{ with $labels.group }}/{{ . }}{{ end }} that are drifting: {{ $value }}"
          description: The fleet's values or forecast errors are outside their historical range.
          dashboard: *model-dashboard
          runbook: '{{ or $externalLabels.grafana_url "http://localhost:3000" }}/d/sensorcast-runbook?viewPanel=13'

      - alert: TrainerFailing
        expr: |
          sum by (pipeline) (increase(sensorcast_trainer_failures_total[30m])) >= 3
          or on (pipeline) max by (pipeline, group) (sensorcast_learning_wait_ratio) > 3
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "The trainer of {{ $labels.pipeline }}{{ with $labels.group }}/{{ . }}{{ end }} keeps dying or has gone quiet"
          description: Scoring continues with the last model version, which is no longer updated.
          dashboard: *model-dashboard
          runbook: '{{ or $externalLabels.grafana_url "http://localhost:3000" }}/d/sensorcast-runbook?viewPanel=14'

  - name: sensorcast-workers
    rules:
      - alert: ConsumerLag
        expr: |
          pipeline:sensorcast_latency_seconds:mean5m > 60
          and on (pipeline) sum by (pipeline) (sensorcast_lag_records) > 0
        for: 10m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.pipeline }} is {{ $value | humanizeDuration }} behind its input"
          description: Scores and alerts are delayed by that time. No input is lost within the topic's retention.
          dashboard: *fleet-dashboard
          runbook: '{{ or $externalLabels.grafana_url "http://localhost:3000" }}/d/sensorcast-runbook?viewPanel=15'

      - alert: ShardsWaiting
        expr: sum by (pipeline, reason) (sensorcast_waiting_shards) > 0
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "{{ $value }} shards of {{ $labels.pipeline }} are waiting for {{ $labels.reason }}"
          description: Their devices are not scored. State and readings remain in Kafka.
          dashboard: *fleet-dashboard
          runbook: '{{ or $externalLabels.grafana_url "http://localhost:3000" }}/d/sensorcast-runbook?viewPanel=16'

      - alert: InputLost
        expr: |
          sum by (pipeline) (increase(sensorcast_expired_records_total[15m])) > 0
          or sum by (pipeline) (
            sensorcast_expired_records_total > 0 unless sensorcast_expired_records_total offset 15m
          )
        for: 0s
        labels: {severity: ticket}
        annotations:
          summary: "Input of {{ $labels.pipeline }} expired before it was read"
          description: Kafka deleted records that no worker had consumed. They will never be scored.
          dashboard: *fleet-dashboard
          runbook: '{{ or $externalLabels.grafana_url "http://localhost:3000" }}/d/sensorcast-runbook?viewPanel=17'

      - alert: WorkerStalled
        expr: |
          max by (pipeline, instance) (
            time() - sensorcast_loop_timestamp_seconds > 120
            or sensorcast_ready == 0
            or (
              sensorcast_lag_records > 0
              unless sum without (outcome) (rate(sensorcast_readings_total[5m])) > 0
              unless sum without (reason) (rate(sensorcast_dead_letters_total[5m])) > 0
            )
          )
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "Worker {{ $labels.instance }} of {{ $labels.pipeline }} is stalled"
          description: Its loop has stopped, or it cannot consume. Its devices are not being scored.
          dashboard: *fleet-dashboard
          runbook: '{{ or $externalLabels.grafana_url "http://localhost:3000" }}/d/sensorcast-runbook?viewPanel=18'

      - alert: WorkerAbsent
        expr: |
          (
            group by (pipeline) (max_over_time(sensorcast_ready[1d]))
            unless group by (pipeline) (sensorcast_ready)
          )
          or absent_over_time(sensorcast_ready[1d])
        for: 3m
        labels: {severity: page}
        annotations:
          summary: 'No worker of {{ or $labels.pipeline "any pipeline" }} is reporting'
          description: No device alert can fire until a worker exports metrics again.
          runbook: '{{ or $externalLabels.grafana_url "http://localhost:3000" }}/d/sensorcast-runbook?viewPanel=19'

      - alert: WorkerDown
        expr: up{job="sensorcast"} == 0
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "Worker {{ $labels.instance }} can't be scraped"
          description: If it is still consuming, the incidents of its devices raise no alerts.
          runbook: '{{ or $externalLabels.grafana_url "http://localhost:3000" }}/d/sensorcast-runbook?viewPanel=20'
