# Adds workers when the consumer group's lag grows. Never removes one.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: sensorcast
spec:
  scaleTargetRef: {name: sensorcast}
  # At least one worker must run to detect that the input has stopped.
  minReplicaCount: 1
  # Workers beyond the number of partitions would be idle.
  maxReplicaCount: 6
  advanced:
    horizontalPodAutoscalerConfig:
      # Each rescaling moves device state between workers, which temporarily increases the lag.
      behavior:
        scaleUp: {stabilizationWindowSeconds: 180}
        # A low lag does not imply that fewer workers have the memory for all devices.
        scaleDown: {selectPolicy: Disabled}
  triggers:
    - type: kafka
      # Without `topic`, the lag is summed over all of the group's topics, including internal ones.
      metadata:
        bootstrapServers: kafka.default.svc:9092
        consumerGroup: pumps
        lagThreshold: "20000"
        offsetResetPolicy: earliest
