apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenport
spec:
  # A rollout frees a card before it asks for one.
  strategy:
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
  template:
    spec:
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: tokenport
          resources:
            requests: { memory: 2Gi }
            limits: { cpu: "4", memory: 8Gi, nvidia.com/gpu: 1 }
