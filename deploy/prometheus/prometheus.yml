global:
  scrape_interval: 15s
  evaluation_interval: 15s
  external_labels:
    # The start of the links in alerts: Grafana's URL as its users reach it, with no trailing slash.
    grafana_url: http://localhost:3000

rule_files: [recording.yml, alerts.yml]

alerting:
  alert_relabel_configs:
    - {action: labeldrop, regex: grafana_url}
  alertmanagers:
    - static_configs:
        - targets: ["alertmanager:9093"]

scrape_configs:
  - job_name: sensorcast
    # One target for each address that the name resolves to, so that every worker is scraped.
    dns_sd_configs:
      - {names: [worker], type: A, port: 9464}

  # For workers that set metrics.pushgateway instead of being scraped:
  # - job_name: pushgateway
  #   honor_labels: true
  #   static_configs:
  #     - targets: ["pushgateway:9091"]
