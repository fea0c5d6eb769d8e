apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: tokenport
spec:
  # The alerts expect the job `tokenport`, even if an overlay renames the Service.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      app.kubernetes.io/name: tokenport
  endpoints:
    - port: http
      path: /metrics
      interval: 15s
