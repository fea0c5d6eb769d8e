apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - service-monitor.yaml
patches:
  # A Prometheus that also reads these annotations would scrape each pod twice.
  - patch: |-
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: tokenport
      spec:
        template:
          metadata:
            annotations:
              prometheus.io/scrape: null
              prometheus.io/port: null
