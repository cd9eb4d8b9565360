# The champion of `shop` over HTTP. Edit the image and the name. docs/operations.md lists the secrets.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gpan-server
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels: {app: gpan-server}
  template:
    metadata:
      labels: {app: gpan-server}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 40
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      containers:
        - name: server
          image: registry.example.com/gpan-server:0.4.0
          args: [
            "models:/shop@champion", --host=0.0.0.0, --port=8080, --workers=1,
            "--events=redis://valkey:6379/0",
          ]
          env:
            - {name: MLFLOW_TRACKING_URI, value: "http://mlflow:5000"}
            - {name: GPAN_HOME, value: /tmp/gpan}
            - name: GPAN_SERVE_TOKEN
              valueFrom:
                secretKeyRef: {name: gpan-server, key: token}
            - name: GPAN_EVENTS_PASSWORD
              valueFrom:
                secretKeyRef: {name: gpan-server, key: events-password}
          envFrom:
            - secretRef: {name: mlflow-client}
          ports:
            - containerPort: 8080
          # The port opens once a model is warm. /health stays 200 while MLflow is down.
          startupProbe:
            httpGet: {path: /health, port: 8080}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /health, port: 8080}
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /health, port: 8080}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop: # the Service goes on sending requests for a moment after a pod is told to stop
              sleep: {seconds: 5}
          resources: # a swap holds two models, and loads the new one on a second thread
            requests: {cpu: "1", memory: 2Gi}
            limits: {cpu: "2", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: scratch # keeps the last model when the container restarts, but not for a new pod
          emptyDir: {sizeLimit: 4Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: gpan-server
spec:
  selector: {app: gpan-server}
  ports:
    - port: 8080
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gpan-server
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: gpan-server}
---
# To let a namespace's pods call it: kubectl label namespace NAME gpan-client=true
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gpan-server-clients
spec:
  podSelector:
    matchLabels: {app: gpan-server}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {gpan-client: "true"}
      ports:
        - port: 8080
