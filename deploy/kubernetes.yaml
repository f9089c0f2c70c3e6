# Replicas that scale on the time that requests wait. They need:
# - the image of deploy/Dockerfile, and the models in a volume claim `tindra-models`
# - a secret: kubectl create secret generic tindra --from-literal=token=...
# - Prometheus, scraping the pods with that token, and its adapter with deploy/adapter.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tindra
spec:
  selector:
    matchLabels: { app: tindra }
  strategy:
    rollingUpdate: { maxUnavailable: 0 }
  template:
    metadata:
      labels: { app: tindra }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8080"
    spec:
      # More than the drain's delay and its limit together.
      terminationGracePeriodSeconds: 40
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: tindra
          image: tindra:latest
          args: [serve, /mnt/models, "--listen=0.0.0.0:8080", --drain-delay=10]
          env:
            - name: TINDRA_TOKEN
              valueFrom:
                secretKeyRef: { name: tindra, key: token }
          ports:
            - { name: http, containerPort: 8080 }
          # The port opens once the models have loaded.
          startupProbe:
            httpGet: { path: /v2/health/live, port: http }
            periodSeconds: 1
            failureThreshold: 600
          livenessProbe:
            httpGet: { path: /v2/health/live, port: http }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /v2/health/ready, port: http }
            periodSeconds: 2
          resources:
            # Tindra starts as many threads as the limit allows.
            requests: { cpu: "2", memory: 2Gi }
            limits: { cpu: "2", memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: models, mountPath: /mnt/models, readOnly: true }
      volumes:
        - name: models
          persistentVolumeClaim: { claimName: tindra-models, readOnly: true }
---
apiVersion: v1
kind: Service
metadata:
  name: tindra
spec:
  selector: { app: tindra }
  ports:
    # Both lead to the one port. A service mesh picks the protocol by the name.
    - { name: http, port: 8080, targetPort: http }
    - { name: grpc, port: 9000, targetPort: http }
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: tindra
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: tindra }
  minReplicas: 2
  maxReplicas: 20
  metrics:
    - type: Pods
      pods:
        metric: { name: tindra_mean_queue_seconds }
        # 20 ms.
        target: { type: AverageValue, averageValue: 20m }
