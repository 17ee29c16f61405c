# The live page and the metrics show readings and have no authentication. Probes and
# `kubectl port-forward` are not affected by this policy.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: sensorcast
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: sensorcast}
  policyTypes: [Ingress]
  ingress:
    - from:
        # Prometheus, in any namespace. Change the label if your Prometheus pods have another.
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/name: prometheus}
      ports:
        - port: http
