apiVersion: 1
providers:
  - name: sensorcast
    folder: sensorcast
    options: {path: /etc/grafana/dashboards}
