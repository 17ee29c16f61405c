# Set your image here and your settings in config.yaml, then: kubectl apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - workers.yaml
  - network-policy.yaml
  - scaling.yaml # requires KEDA; remove it for a fixed number of workers
images:
  - {name: sensorcast, newName: registry.example.com/sensorcast, newTag: 0.1.0}
configMapGenerator:
  - {name: sensorcast, files: [config.yaml]}
