# Aggregates over the workers of a pipeline. alerts.yml requires these rules.
# `group` is absent, and so equal in all series, if the pipeline's config has no `groups`.
groups:
  - name: sensorcast-recording
    rules:
      # Exists while no worker is ready, for up to 30 minutes. The rules that use it keep their
      # previous values, so that a slow restart neither resolves an alert nor pages again.
      - record: pipeline:sensorcast_outage:group
        expr: |
          group by (pipeline) (max_over_time(sensorcast_ready[30m]) == 1)
          unless group by (pipeline) (sensorcast_ready == 1)

      - record: pipeline:sensorcast_devices:sum
        expr: |
          (pipeline:sensorcast_devices:sum and on (pipeline) pipeline:sensorcast_outage:group)
          or sum by (pipeline, group) (sensorcast_devices)

      # Spans gaps of one minute and keeps the labels of the previous evaluation, so that an incident
      # remains one alert when its device moves to another worker. That worker may export another
      # channel for an anomaly. The names of the device's labels are unknown here, so `topk` selects
      # one worker's series, and `without` drops the usual labels of a worker.
      - record: device:sensorcast_incident:max1m
        expr: |
          (
            device:sensorcast_incident:max1m{kind="anomaly"}
            and on (pipeline, group, kind, device) max_over_time(sensorcast_incident[1m])
          )
          or on (pipeline, group, kind, device) (
            (
              device:sensorcast_incident:max1m
              and on (pipeline, group, kind, device, channel) max_over_time(sensorcast_incident[1m])
            )
            or on (pipeline, group, kind, device, channel)
            max without (job, instance, namespace, service, endpoint, node, pod, container) (
              topk by (pipeline, group, kind, device, channel) (1, max_over_time(sensorcast_incident[1m]))
            )
          )
          or on (pipeline, group, kind, device)
          (device:sensorcast_incident:max1m and on (pipeline) pipeline:sensorcast_outage:group)

      - record: pipeline_kind:sensorcast_incidents:sum
        expr: |
          (pipeline_kind:sensorcast_incidents:sum and on (pipeline) pipeline:sensorcast_outage:group)
          or sum by (pipeline, group, kind) (
            sensorcast_incidents_unlisted
            or max without (channel) (sensorcast_incident)
          )

      # The window is longer than that of the device alerts, so it inhibits them until they resolve.
      - record: pipeline_kind:sensorcast_incidents:max3m
        expr: max_over_time(pipeline_kind:sensorcast_incidents:sum[3m])

      - record: pipeline_kind:sensorcast_incidents:ratio3m
        expr: |
          pipeline_kind:sensorcast_incidents:max3m
          / on (pipeline, group) group_left () max_over_time(pipeline:sensorcast_devices:sum[3m])

      # Subtracts the incidents that have been open for 12 hours, once that much history exists. The
      # 0.1 quantile replaces the minimum, which any worker restart would lower.
      - record: pipeline_kind:sensorcast_incidents:recent3m
        expr: |
          pipeline_kind:sensorcast_incidents:max3m - (
            quantile_over_time(0.1, pipeline_kind:sensorcast_incidents:sum[12h])
            and count_over_time(pipeline_kind:sensorcast_incidents:sum[12h] offset 11h)
          )
          or pipeline_kind:sensorcast_incidents:max3m

      # The mean of the slowest worker. It commits few batches, so a mean over all would hide it.
      - record: pipeline:sensorcast_latency_seconds:mean5m
        expr: |
          max by (pipeline) (
            rate(sensorcast_latency_seconds_sum[5m])
            / (rate(sensorcast_latency_seconds_count[5m]) > 0)
          )

      - record: pipeline:sensorcast_forecast_skill:ratio6h
        expr: |
          1 - sum by (pipeline, group) (rate(sensorcast_forecast_scaled_error_total[6h]))
          / (sum by (pipeline, group) (rate(sensorcast_forecast_naive_scaled_error_total[6h])) > 0)
