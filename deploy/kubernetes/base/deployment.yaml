apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenport
spec:
  # The autoscaler owns the number of replicas.
  strategy:
    rollingUpdate:
      maxUnavailable: 0
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      automountServiceAccountToken: false
      # Longer than the server's drain and shutdown times together.
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: tokenport
      containers:
        - name: tokenport
          image: tokenport
          ports:
            - name: http
              containerPort: 8000
          # Further flags, and where to send traces.
          envFrom:
            - configMapRef: { name: tokenport, optional: true }
          env:
            # Time for every node to stop sending new connections here.
            - name: TOKENPORT_DRAIN_SECONDS
              value: "10"
            - name: TOKENPORT_SHUTDOWN_SECONDS
              value: "25"
            - name: TOKENPORT_API_KEY
              valueFrom:
                secretKeyRef: { name: tokenport, key: api-key, optional: true }
          resources:
            requests: { cpu: "1", memory: 1Gi }
            # The server fits its threads, workers and memory to these limits.
            limits: { cpu: "2", memory: 4Gi }
          startupProbe:
            httpGet: { path: /ready, port: http }
            periodSeconds: 1
            failureThreshold: 300
          readinessProbe:
            httpGet: { path: /ready, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
          # It also fails when the GPU is lost, which only a restart mends.
          livenessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            # Workers share their metrics through files.
            - name: tmp
              mountPath: /tmp
      volumes:
        - name: tmp
          emptyDir: { sizeLimit: 256Mi }
