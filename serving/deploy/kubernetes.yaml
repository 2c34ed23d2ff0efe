# Set the base path below, then: kubectl apply -f serving/deploy/kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: model
spec:
  replicas: 2
  selector:
    matchLabels: {app: model}
  template:
    metadata:
      labels: {app: model}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 65534}
      containers:
        - name: serving
          image: tensorflow/serving:2.21.0
          command: [tensorflow_model_server]
          args:
            - --port=8500
            - --rest_api_port=8501
            - --model_name=model
            - --model_base_path=gs://BUCKET/models/model
            - --file_system_poll_wait_seconds=30
          ports:
            - {name: grpc, containerPort: 8500}
            - {name: rest, containerPort: 8501}
          # Metadata answers 200 only once a version has loaded; status does so while it loads.
          startupProbe:
            httpGet: {path: /v1/models/model/metadata, port: rest}
            periodSeconds: 5
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /v1/models/model/metadata, port: rest}
          livenessProbe:
            tcpSocket: {port: grpc}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: model
spec:
  selector: {app: model}
  ports:
    - {name: grpc, port: 8500, targetPort: grpc}
    - {name: rest, port: 8501, targetPort: rest}
