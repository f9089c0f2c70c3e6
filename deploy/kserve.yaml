# Lets KServe run ONNX models on Tindra. Set `image` to where you have pushed deploy/Dockerfile's.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: tindra
spec:
  annotations:
    prometheus.kserve.io/port: "8080"
    prometheus.kserve.io/path: /metrics
  supportedModelFormats:
    # Above Triton's 1 and OpenVINO's 2.
    - name: onnx
      version: "1"
      autoSelect: true
      priority: 3
  protocolVersions: [v2, grpc-v2]
  containers:
    - name: kserve-container
      image: tindra:latest
      args:
        - serve
        # One model takes the service's name. The models of a repository keep their own.
        - "{{.Name}}=/mnt/models"
        - --listen=0.0.0.0:8080
        # KServe's gateway decides who gets in.
        - --public
        - --drain-delay=5
        - --drain-seconds=20
      ports:
        - containerPort: 8080
          protocol: TCP
      # KServe's own probe only opens a connection, and so would not notice a drain.
      readinessProbe:
        httpGet: { path: /v2/health/ready, port: 8080 }
        periodSeconds: 2
        failureThreshold: 2
      resources:
        # Tindra starts as many threads as the limit allows.
        requests: { cpu: "1", memory: 2Gi }
        limits: { cpu: "1", memory: 2Gi }
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities: { drop: [ALL] }
