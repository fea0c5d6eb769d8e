apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: tokenport
spec:
  # Each replica takes a card.
  maxReplicas: 4
