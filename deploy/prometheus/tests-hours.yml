# Test cases that span many hours, with a longer evaluation_interval than those in tests.yml.
rule_files: [recording.yml, alerts.yml]
evaluation_interval: 5m
group_eval_order: [sensorcast-recording, sensorcast-devices, sensorcast-fleet, sensorcast-model, sensorcast-workers]

tests:
  - name: 30 long-silent devices of 1,000 do not fire FleetIncident, but 25 newly silent ones do
    interval: 5m
    input_series:
      - {series: 'sensorcast_devices{pipeline="p", status="ok"}', values: 1000x140}
      - {series: 'sensorcast_incidents_unlisted{pipeline="p", kind="silence"}', values: 30x60 0 30x72 55x4}
    promql_expr_test:
      - expr: pipeline_kind:sensorcast_incidents:recent3m
        eval_time: 665m
        exp_samples: [{labels: 'pipeline_kind:sensorcast_incidents:recent3m{pipeline="p", kind="silence"}', value: 0}]
    alert_rule_test:
      - {alertname: FleetIncident, eval_time: 665m, exp_alerts: []}
      - alertname: FleetIncident
        eval_time: 685m
        exp_alerts:
          - exp_labels: {severity: page, pipeline: p, kind: silence}
            exp_annotations:
              summary: 55 devices of p have an incident of kind silence
              description: This many simultaneous incidents indicate a common cause. Their device alerts are inhibited.
              dashboard: http://localhost:3000/d/sensorcast-fleet?var-pipeline=p
              runbook: http://localhost:3000/d/sensorcast-runbook?viewPanel=8
