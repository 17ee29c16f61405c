# State is stored in Kafka, so a Deployment suffices. The workers elect one of them as the trainer.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sensorcast
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: sensorcast}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {app.kubernetes.io/name: sensorcast}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: sensorcast
          args: [run, /etc/sensorcast/config.yaml]
          # Store each password in this secret, as the SENSORCAST_ variable of its setting.
          envFrom:
            - secretRef: {name: sensorcast, optional: true}
          ports:
            - {name: http, containerPort: 9464}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 20
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 3Gi}
            limits: {cpu: "2", memory: 6Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/sensorcast, readOnly: true}
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: sensorcast}}
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
# Headless, so that its name resolves to every worker and Prometheus can scrape each.
apiVersion: v1
kind: Service
metadata:
  name: sensorcast
  labels: {app.kubernetes.io/name: sensorcast}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: sensorcast}
  ports:
    - {name: http, port: 9464, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: sensorcast
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: sensorcast}
