# Configure the two receivers with your pager and ticket queue. By default they send nothing.
# docs/metrics.md has an example that routes by a device label such as `site`.
route:
  receiver: tickets
  group_by: [pipeline, alertname]
  group_wait: 30s
  group_interval: 2m
  repeat_interval: 12h
  routes:
    - matchers: [severity="page"]
      receiver: pager

receivers:
  - name: pager
    # webhook_configs:
    #   - url: http://pager.example.com/alerts
  - name: tickets

# Inhibit the alerts that share a root cause, so that it produces one page.
inhibit_rules:
  - source_matchers: [alertname="FleetIncident"]
    target_matchers: [scope="device"]
    equal: [pipeline, group, kind]

  # A fleet-wide incident also increases the forecast error.
  - source_matchers: [alertname="FleetIncident"]
    target_matchers: [scope="model"]
    equal: [pipeline, group]

  - source_matchers: [alertname="Drift"]
    target_matchers: [alertname="ForecastWorseThanNaive"]
    equal: [pipeline, group]

  # A channel that approaches its limit is also anomalous.
  - source_matchers: [alertname="DeviceAnomalous"]
    target_matchers: [alertname="LimitForecast"]
    equal: [pipeline, group, device, channel]

  - source_matchers: [alertname="WorkerStalled"]
    target_matchers: ['alertname=~"ConsumerLag|TrainerFailing"']
    equal: [pipeline]

  # No `equal`: a worker that cannot be scraped has no pipeline label.
  - source_matchers: [alertname="WorkerAbsent"]
    target_matchers: [alertname="WorkerDown"]
