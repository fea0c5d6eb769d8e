apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: tokenport
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: tokenport }
  minReplicas: 2
  maxReplicas: 20
  metrics:
    # Small requests share one event loop, so a pod is full at about one core: its request.
    - type: Resource
      resource:
        name: cpu
        target: { type: Utilization, averageUtilization: 70 }
