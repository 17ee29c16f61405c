# promtool test rules deploy/prometheus/tests.yml
rule_files: [recording.yml, alerts.yml]
evaluation_interval: 15s

tests:
  - name: an incident fires, keeps its labels on a worker that exports another channel, and resolves
    external_labels: {grafana_url: "https://grafana.example.com"}
    interval: 15s
    input_series:
      - series: sensorcast_incident{pipeline="p", instance="a", kind="anomaly", device="d1", channel="temp"}
        values: 1x8 stale
      - series: sensorcast_incident{pipeline="p", instance="b", kind="anomaly", device="d1", channel="rpm"}
        values: _x11 1x8 stale
      - series: sensorcast_incident_value{pipeline="p", instance="b", kind="anomaly", device="d1", channel="rpm"}
        values: _x11 1500+0.5x8 stale
      - series: sensorcast_incident_expected{pipeline="p", instance="b", kind="anomaly", device="d1", channel="rpm"}
        values: _x11 1200x8 stale
      - series: sensorcast_incident_score{pipeline="p", instance="b", kind="anomaly", device="d1", channel="rpm"}
        values: _x11 1+1x8 stale
    promql_expr_test:
      - expr: device:sensorcast_incident:max1m
        eval_time: 150s
        exp_samples:
          - labels: device:sensorcast_incident:max1m{pipeline="p", kind="anomaly", device="d1", channel="temp"}
            value: 1
    alert_rule_test:
      - {alertname: DeviceAnomalous, eval_time: 30s, exp_alerts: []}
      - alertname: DeviceAnomalous
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: page, scope: device, pipeline: p, kind: anomaly, device: d1, channel: temp}
            exp_annotations:
              summary: d1 is anomalous in temp
              description: rpm read 1502.5, expected 1200, with a score of 6.00. A score of 1 or more is anomalous.
              dashboard: https://grafana.example.com/d/sensorcast-device?var-pipeline=p&var-device=d1
              runbook: https://grafana.example.com/d/sensorcast-runbook?viewPanel=1
      - {alertname: DeviceAnomalous, eval_time: 7m, exp_alerts: []}

  - name: incidents and their fleet ratio persist while no worker is ready, and resolve afterwards
    interval: 15s
    input_series:
      - {series: 'sensorcast_ready{pipeline="p"}', values: 1x8 stale _x19 0x9 1x20}
      - {series: 'sensorcast_devices{pipeline="p", status="ok"}', values: 2x8 stale _x19 0x9 2x20}
      - {series: 'sensorcast_incident{pipeline="p", kind="silence", device="d1"}', values: 1x8 stale}
    promql_expr_test:
      - expr: pipeline:sensorcast_outage:group
        eval_time: 9m
        exp_samples: [{labels: 'pipeline:sensorcast_outage:group{pipeline="p"}', value: 1}]
      - expr: count(ALERTS{alertname="DeviceSilent", alertstate="firing"})
        eval_time: 9m
        exp_samples: [{value: 1}]
      - expr: max(pipeline_kind:sensorcast_incidents:ratio3m)
        eval_time: 9m
        exp_samples: [{value: 0.5}]
    alert_rule_test:
      - {alertname: DeviceSilent, eval_time: 11m, exp_alerts: []}

  - name: each other incident kind fires its alert, and a few incidents do not fire FleetIncident
    interval: 15s
    input_series:
      - {series: 'sensorcast_devices{pipeline="p", status="ok"}', values: 50x20}
      - {series: 'sensorcast_incident{pipeline="p", kind="silence", device="d1"}', values: 1x20}
      - {series: 'sensorcast_incident{pipeline="p", kind="sensor_fault", device="d2", channel="rpm"}', values: 1x20}
      - {series: 'sensorcast_incident{pipeline="p", kind="forecast_limit", device="d3", channel="temp"}', values: 1x20}
      - {series: 'sensorcast_incident_expected{pipeline="p", kind="forecast_limit", device="d3", channel="temp"}', values: 91.5x20}
      - {series: 'sensorcast_incidents_unlisted{pipeline="p", kind="anomaly"}', values: 5x20}
    alert_rule_test:
      - {alertname: FleetIncident, eval_time: 3m, exp_alerts: []}
      - alertname: DeviceSilent
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: page, scope: device, pipeline: p, kind: silence, device: d1}
            exp_annotations:
              summary: d1 is silent
              description: It has sent no reading for longer than detection.silence.
              dashboard: http://localhost:3000/d/sensorcast-device?var-pipeline=p&var-device=d1
              runbook: http://localhost:3000/d/sensorcast-runbook?viewPanel=2
      - alertname: SensorFault
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: ticket, scope: device, pipeline: p, kind: sensor_fault, device: d2, channel: rpm}
            exp_annotations:
              summary: The rpm sensor of d2 is faulty
              description: Its readings are null, of bad quality, sentinels or outside the channel's range.
              dashboard: http://localhost:3000/d/sensorcast-device?var-pipeline=p&var-device=d2
              runbook: http://localhost:3000/d/sensorcast-runbook?viewPanel=3
      - alertname: LimitForecast
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: page, scope: device, pipeline: p, kind: forecast_limit, device: d3, channel: temp}
            exp_annotations:
              summary: temp of d3 is heading past its limit
              description: The forecast crosses one of the channel's limits within the horizon, at 91.5.
              dashboard: http://localhost:3000/d/sensorcast-device?var-pipeline=p&var-device=d3
              runbook: http://localhost:3000/d/sensorcast-runbook?viewPanel=7
      - alertname: IncidentsUnlisted
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: page, scope: device, pipeline: p, kind: anomaly}
            exp_annotations:
              summary: 5 incidents of kind anomaly have no alert of their own
              description: A worker has more incidents than its series limit. The alerts topic contains all of them.
              dashboard: http://localhost:3000/d/sensorcast-fleet?var-pipeline=p
              runbook: http://localhost:3000/d/sensorcast-runbook?viewPanel=11

  - name: 2,000 of 100,000 devices on two workers fire FleetIncident before and after the device alerts
    interval: 15s
    input_series:
      - {series: 'sensorcast_devices{pipeline="p", instance="a", status="ok"}', values: 50000x60}
      - {series: 'sensorcast_devices{pipeline="p", instance="b", status="ok"}', values: 50000x60}
      - {series: 'sensorcast_incident{pipeline="p", instance="a", kind="anomaly", device="d1", channel="temp"}', values: 1x20 stale}
      - {series: 'sensorcast_incidents_unlisted{pipeline="p", instance="a", kind="anomaly"}', values: 999x20 0x40}
      - {series: 'sensorcast_incidents_unlisted{pipeline="p", instance="b", kind="anomaly"}', values: 1000x20 0x40}
    promql_expr_test:
      - expr: pipeline:sensorcast_devices:sum
        eval_time: 1m
        exp_samples: [{labels: 'pipeline:sensorcast_devices:sum{pipeline="p"}', value: 100000}]
      - expr: pipeline_kind:sensorcast_incidents:sum
        eval_time: 1m
        exp_samples: [{labels: 'pipeline_kind:sensorcast_incidents:sum{pipeline="p", kind="anomaly"}', value: 2000}]
      - expr: pipeline_kind:sensorcast_incidents:max3m
        eval_time: 7m
        exp_samples: [{labels: 'pipeline_kind:sensorcast_incidents:max3m{pipeline="p", kind="anomaly"}', value: 2000}]
      - expr: pipeline_kind:sensorcast_incidents:ratio3m
        eval_time: 1m
        exp_samples: [{labels: 'pipeline_kind:sensorcast_incidents:ratio3m{pipeline="p", kind="anomaly"}', value: 0.02}]
    alert_rule_test:
      - {alertname: DeviceAnomalous, eval_time: 30s, exp_alerts: []}
      - alertname: FleetIncident
        eval_time: 30s
        exp_alerts: &fleet
          - exp_labels: {severity: page, pipeline: p, kind: anomaly}
            exp_annotations:
              summary: 2000 devices of p have an incident of kind anomaly
              description: This many simultaneous incidents indicate a common cause. Their device alerts are inhibited.
              dashboard: http://localhost:3000/d/sensorcast-fleet?var-pipeline=p
              runbook: http://localhost:3000/d/sensorcast-runbook?viewPanel=8
      - {alertname: DeviceAnomalous, eval_time: 7m, exp_alerts: []}
      - {alertname: FleetIncident, eval_time: 7m, exp_alerts: *fleet}
      - {alertname: FleetIncident, eval_time: 9m, exp_alerts: []}

  - name: FleetIncident fires first when the input of a small fleet stops
    interval: 15s
    input_series:
      - {series: 'sensorcast_devices{pipeline="p", status="silent"}', values: 3x10}
      - {series: 'sensorcast_incident{pipeline="p", kind="silence", device="d1"}', values: 1x10}
      - {series: 'sensorcast_incident{pipeline="p", kind="silence", device="d2"}', values: _ 1x9}
      - {series: 'sensorcast_incident{pipeline="p", kind="silence", device="d3"}', values: _x4 1x6}
    alert_rule_test:
      - {alertname: DeviceSilent, eval_time: 90s, exp_alerts: []}
      - alertname: FleetIncident
        eval_time: 90s
        exp_alerts:
          - exp_labels: {severity: page, pipeline: p, kind: silence}
            exp_annotations:
              summary: 3 devices of p have an incident of kind silence
              description: This many simultaneous incidents indicate a common cause. Their device alerts are inhibited.
              dashboard: http://localhost:3000/d/sensorcast-fleet?var-pipeline=p
              runbook: http://localhost:3000/d/sensorcast-runbook?viewPanel=8

  - name: model alerts fire for degraded pipelines, and not for a healthy one
    interval: 1m
    input_series:
      - {series: 'sensorcast_forecast_targets_total{pipeline="p"}', values: 0+10x90}
      - {series: 'sensorcast_forecast_scaled_error_total{pipeline="p"}', values: 0+8x90}
      - {series: 'sensorcast_forecast_naive_scaled_error_total{pipeline="p"}', values: 0+4x90}
      - {series: 'sensorcast_forecast_targets_total{pipeline="healthy"}', values: 0+10x90}
      - {series: 'sensorcast_forecast_scaled_error_total{pipeline="healthy"}', values: 0+2x90}
      - {series: 'sensorcast_forecast_naive_scaled_error_total{pipeline="healthy"}', values: 0+4x90}
      - {series: 'sensorcast_drifting{pipeline="p", signal="input", channel="temp"}', values: 1x90}
      - {series: 'sensorcast_drifting{pipeline="p", signal="error", channel="temp"}', values: 1x90}
      - {series: 'sensorcast_drifting{pipeline="healthy", signal="input", channel="temp"}', values: 0x90}
      - {series: 'sensorcast_trainer_failures_total{pipeline="p"}', values: 0+1x90}
      - {series: 'sensorcast_learning_wait_ratio{pipeline="stale"}', values: 4x90}
      - {series: 'sensorcast_learning_wait_ratio{pipeline="healthy"}', values: 1x90}
    promql_expr_test:
      - expr: pipeline:sensorcast_forecast_skill:ratio6h
        eval_time: 30m
        exp_samples:
          - {labels: 'pipeline:sensorcast_forecast_skill:ratio6h{pipeline="p"}', value: -1}
          - {labels: 'pipeline:sensorcast_forecast_skill:ratio6h{pipeline="healthy"}', value: 0.5}
    alert_rule_test:
      - alertname: ForecastWorseThanNaive
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: ticket, scope: model, pipeline: p}
            exp_annotations:
              summary: Forecasts of p are worse than repeating the last value
              description: Their error over six hours is more than 10% above that of the last-value forecast.
              dashboard: http://localhost:3000/d/sensorcast-model?var-pipeline=p
              runbook: http://localhost:3000/d/sensorcast-runbook?viewPanel=12
      - alertname: Drift
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: ticket, scope: model, pipeline: p}
            exp_annotations:
              summary: "Channels of p that are drifting: 1"
              description: The fleet's values or forecast errors are outside their historical range.
              dashboard: http://localhost:3000/d/sensorcast-model?var-pipeline=p
              runbook: http://localhost:3000/d/sensorcast-runbook?viewPanel=13
      - alertname: TrainerFailing
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: ticket, pipeline: p}
            exp_annotations:
              summary: The trainer of p keeps dying or has gone quiet
              description: Scoring continues with the last model version, which is no longer updated.
              dashboard: http://localhost:3000/d/sensorcast-model?var-pipeline=p
              runbook: http://localhost:3000/d/sensorcast-runbook?viewPanel=14
          - exp_labels: {severity: ticket, pipeline: stale}
            exp_annotations:
              summary: The trainer of stale keeps dying or has gone quiet
              description: Scoring continues with the last model version, which is no longer updated.
              dashboard: http://localhost:3000/d/sensorcast-model?var-pipeline=stale
              runbook: http://localhost:3000/d/sensorcast-runbook?viewPanel=14

  - name: a lagging worker fires ConsumerLag, and stalled and idle workers fire WorkerStalled
    interval: 1m
    input_series:
      - {series: 'sensorcast_loop_timestamp_seconds{pipeline="p", instance="lagging"}', values: 0+60x20}
      - {series: 'sensorcast_lag_records{pipeline="p", instance="lagging"}', values: 9000x20}
      - {series: 'sensorcast_readings_total{pipeline="p", instance="lagging", outcome="used"}', values: 0+900x20}
      - {series: 'sensorcast_latency_seconds_sum{pipeline="p", instance="lagging"}', values: 0+7680x20}
      - {series: 'sensorcast_latency_seconds_count{pipeline="p", instance="lagging"}', values: 0+60x20}
      - {series: 'sensorcast_latency_seconds_sum{pipeline="p", instance="healthy"}', values: 0+60x20}
      - {series: 'sensorcast_latency_seconds_count{pipeline="p", instance="healthy"}', values: 0+600x20}
      - {series: 'sensorcast_loop_timestamp_seconds{pipeline="p", instance="stalled"}', values: 0x20}
      - {series: 'sensorcast_lag_records{pipeline="p", instance="idle"}', values: 50x20}
      - {series: 'sensorcast_readings_total{pipeline="p", instance="idle", outcome="used"}', values: 7x20}
    promql_expr_test:
      - expr: pipeline:sensorcast_latency_seconds:mean5m
        eval_time: 10m
        exp_samples: [{labels: 'pipeline:sensorcast_latency_seconds:mean5m{pipeline="p"}', value: 128}]
    alert_rule_test:
      - alertname: ConsumerLag
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: page, pipeline: p}
            exp_annotations:
              summary: p is 2m 8s behind its input
              description: Scores and alerts are delayed by that time. No input is lost within the topic's retention.
              dashboard: http://localhost:3000/d/sensorcast-fleet?var-pipeline=p
              runbook: http://localhost:3000/d/sensorcast-runbook?viewPanel=15
      - alertname: WorkerStalled
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: page, pipeline: p, instance: stalled}
            exp_annotations:
              summary: Worker stalled of p is stalled
              description: Its loop has stopped, or it cannot consume. Its devices are not being scored.
              dashboard: http://localhost:3000/d/sensorcast-fleet?var-pipeline=p
              runbook: http://localhost:3000/d/sensorcast-runbook?viewPanel=18
          - exp_labels: {severity: page, pipeline: p, instance: idle}
            exp_annotations:
              summary: Worker idle of p is stalled
              description: Its loop has stopped, or it cannot consume. Its devices are not being scored.
              dashboard: http://localhost:3000/d/sensorcast-fleet?var-pipeline=p
              runbook: http://localhost:3000/d/sensorcast-runbook?viewPanel=18

  - name: WorkerAbsent and WorkerDown fire when the only worker of a pipeline stops
    interval: 1m
    input_series:
      - {series: 'sensorcast_ready{pipeline="p", instance="a"}', values: 1x4 stale}
      - {series: 'sensorcast_ready{pipeline="healthy", instance="b"}', values: 1x20}
      - {series: 'up{job="sensorcast", instance="a"}', values: 1x4 0x15}
    alert_rule_test:
      - {alertname: WorkerAbsent, eval_time: 6m, exp_alerts: []}
      - alertname: WorkerAbsent
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: page, pipeline: p}
            exp_annotations:
              summary: No worker of p is reporting
              description: No device alert can fire until a worker exports metrics again.
              runbook: http://localhost:3000/d/sensorcast-runbook?viewPanel=19
      - alertname: WorkerDown
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: page, job: sensorcast, instance: a}
            exp_annotations:
              summary: Worker a can't be scraped
              description: If it is still consuming, the incidents of its devices raise no alerts.
              runbook: http://localhost:3000/d/sensorcast-runbook?viewPanel=20

  - name: WorkerAbsent fires if no worker has ever reported
    alert_rule_test:
      - alertname: WorkerAbsent
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations:
              summary: No worker of any pipeline is reporting
              description: No device alert can fire until a worker exports metrics again.
              runbook: http://localhost:3000/d/sensorcast-runbook?viewPanel=19

  - name: a device whose readings are not scored fires an alert that names the cause
    interval: 15s
    input_series:
      - {series: 'sensorcast_incident{pipeline="p", kind="time_fault", device="d1"}', values: 1x20}
      - {series: 'sensorcast_incident{pipeline="p", kind="unscored", device="d2"}', values: 1x20}
      - {series: 'sensorcast_device_rejections{pipeline="p", instance="a", device="d3", reason="bad_time"}', values: 3+1x20 stale}
    alert_rule_test:
      - alertname: TimeFault
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: ticket, scope: device, pipeline: p, kind: time_fault, device: d1}
            exp_annotations:
              summary: d1 has a wrong clock or sends late readings
              description: Its readings are not scored, or are scored at shifted times. The alerts topic has the cause.
              dashboard: http://localhost:3000/d/sensorcast-device?var-pipeline=p&var-device=d1
              runbook: http://localhost:3000/d/sensorcast-runbook?viewPanel=4
      - alertname: DeviceUnscored
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: page, scope: device, pipeline: p, kind: unscored, device: d2}
            exp_annotations:
              summary: No worker has capacity for d2
              description: Its readings remain in Kafka, and are not scored.
              dashboard: http://localhost:3000/d/sensorcast-device?var-pipeline=p&var-device=d2
              runbook: http://localhost:3000/d/sensorcast-runbook?viewPanel=5
      - alertname: DeviceRejected
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: ticket, scope: device, pipeline: p, device: d3, reason: bad_time}
            exp_annotations:
              summary: Messages of d3 are rejected as bad_time
              description: Their readings are not scored. The dead-letter topic has the messages.
              dashboard: http://localhost:3000/d/sensorcast-device?var-pipeline=p&var-device=d3
              runbook: http://localhost:3000/d/sensorcast-runbook?viewPanel=6
      - {alertname: DeviceRejected, eval_time: 7m, exp_alerts: []}

  - name: high rates of masked readings and dead letters fire, even without rows, and low rates do not
    interval: 1m
    input_series:
      - {series: 'sensorcast_readings_total{pipeline="p", outcome="used"}', values: 0+750x20}
      - {series: 'sensorcast_readings_total{pipeline="p", outcome="not_a_number"}', values: 0+250x20}
      - {series: 'sensorcast_rows_total{pipeline="p"}', values: 0x20}
      - {series: 'sensorcast_dead_letters_total{pipeline="p", reason="malformed"}', values: 0+5x20}
      - {series: 'sensorcast_readings_total{pipeline="q", outcome="used"}', values: 0+950x20}
      - {series: 'sensorcast_readings_total{pipeline="q", outcome="not_a_number"}', values: 0+50x20}
      - {series: 'sensorcast_rows_total{pipeline="q"}', values: 0+1000x20}
      - {series: 'sensorcast_dead_letters_total{pipeline="q", reason="late"}', values: 0+5x20}
    alert_rule_test:
      - alertname: ReadingsMasked
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: ticket, pipeline: p}
            exp_annotations:
              summary: 25% of the readings of p are masked
              description: They are null, unparsable, of bad quality or out of range, and are not scored.
              dashboard: http://localhost:3000/d/sensorcast-fleet?var-pipeline=p
              runbook: http://localhost:3000/d/sensorcast-runbook?viewPanel=9
      - alertname: DeadLetters
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: ticket, pipeline: p, reason: malformed}
            exp_annotations:
              summary: p is rejecting messages as malformed
              description: There is more than one such dead letter per 100 rows. Their readings are not scored.
              dashboard: http://localhost:3000/d/sensorcast-fleet?var-pipeline=p
              runbook: http://localhost:3000/d/sensorcast-runbook?viewPanel=10

  - name: waiting shards fire, and so does expired input from a counter's first sample on
    interval: 1m
    input_series:
      - {series: 'sensorcast_waiting_shards{pipeline="p", reason="capacity"}', values: 2x20}
      - {series: 'sensorcast_waiting_shards{pipeline="p", reason="upgrade"}', values: 0x20}
      - {series: 'sensorcast_expired_records_total{pipeline="p"}', values: 40x20}
    alert_rule_test:
      - alertname: ShardsWaiting
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: page, pipeline: p, reason: capacity}
            exp_annotations:
              summary: 2 shards of p are waiting for capacity
              description: Their devices are not scored. State and readings remain in Kafka.
              dashboard: http://localhost:3000/d/sensorcast-fleet?var-pipeline=p
              runbook: http://localhost:3000/d/sensorcast-runbook?viewPanel=16
      - alertname: InputLost
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: ticket, pipeline: p}
            exp_annotations:
              summary: Input of p expired before it was read
              description: Kafka deleted records that no worker had consumed. They will never be scored.
              dashboard: http://localhost:3000/d/sensorcast-fleet?var-pipeline=p
              runbook: http://localhost:3000/d/sensorcast-runbook?viewPanel=17
      - {alertname: InputLost, eval_time: 18m, exp_alerts: []}

  - name: device alerts have the group and the device's labels, and none of the worker's
    interval: 15s
    input_series:
      - series: sensorcast_incident{pipeline="p", pod="a", group="fans", site="north", kind="anomaly", device="d1", channel="temp"}
        values: 1x20
      - series: sensorcast_incident{pipeline="p", pod="a", group="kilns", site="south", kind="anomaly", device="d1", channel="gas"}
        values: 1x20
      - series: sensorcast_incident_value{pipeline="p", pod="a", group="kilns", site="south", kind="anomaly", device="d1", channel="gas"}
        values: 7x20
      - series: sensorcast_device_rejections{pipeline="p", pod="a", group="fans", site="north", device="d1", reason="malformed"}
        values: 3x20
      # An incident that moves between workers which differ in a label that the rules do not drop.
      - {series: 'sensorcast_incident{pipeline="p", zone="a", site="north", kind="silence", device="d2"}', values: 1x4 stale}
      - {series: 'sensorcast_incident{pipeline="p", zone="b", site="north", kind="silence", device="d2"}', values: _x5 1x15}
    promql_expr_test:
      - expr: count by (site) (ALERTS{alertname="DeviceSilent", alertstate="firing"})
        eval_time: 150s
        exp_samples: [{labels: '{site="north"}', value: 1}]
    alert_rule_test:
      - alertname: DeviceAnomalous
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: page, scope: device, pipeline: p, group: fans, site: north, kind: anomaly, device: d1, channel: temp}
            exp_annotations:
              summary: d1 is anomalous in temp
              description: A score of 1 or more is anomalous.
              dashboard: http://localhost:3000/d/sensorcast-device?var-pipeline=p&var-group=fans&var-device=d1
              runbook: http://localhost:3000/d/sensorcast-runbook?viewPanel=1
          - exp_labels: {severity: page, scope: device, pipeline: p, group: kilns, site: south, kind: anomaly, device: d1, channel: gas}
            exp_annotations:
              summary: d1 is anomalous in gas
              description: gas read 7. A score of 1 or more is anomalous.
              dashboard: http://localhost:3000/d/sensorcast-device?var-pipeline=p&var-group=kilns&var-device=d1
              runbook: http://localhost:3000/d/sensorcast-runbook?viewPanel=1
      - alertname: DeviceRejected
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: ticket, scope: device, pipeline: p, group: fans, site: north, device: d1, reason: malformed}
            exp_annotations:
              summary: Messages of d1 are rejected as malformed
              description: Their readings are not scored. The dead-letter topic has the messages.
              dashboard: http://localhost:3000/d/sensorcast-device?var-pipeline=p&var-group=fans&var-device=d1
              runbook: http://localhost:3000/d/sensorcast-runbook?viewPanel=6

  - name: FleetIncident compares the incidents of a group with the devices of that group
    interval: 15s
    input_series:
      - {series: 'sensorcast_devices{pipeline="p", group="fans", status="ok"}', values: 500x10}
      - {series: 'sensorcast_devices{pipeline="p", group="kilns", status="ok"}', values: 8x10}
      - {series: 'sensorcast_incidents_unlisted{pipeline="p", group="fans", kind="silence"}', values: 5x10}
      - {series: 'sensorcast_incidents_unlisted{pipeline="p", group="kilns", kind="silence"}', values: 5x10}
    alert_rule_test:
      - alertname: FleetIncident
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: page, pipeline: p, group: kilns, kind: silence}
            exp_annotations:
              summary: 5 devices of p/kilns have an incident of kind silence
              description: This many simultaneous incidents indicate a common cause. Their device alerts are inhibited.
              dashboard: http://localhost:3000/d/sensorcast-fleet?var-pipeline=p&var-group=kilns
              runbook: http://localhost:3000/d/sensorcast-runbook?viewPanel=8
