# MLflow with passwords on: runs in PostgreSQL, artifacts in a bucket that only the server needs to reach.
# Nothing is exposed outside the namespace; use kubectl port-forward. Edit the image and the bucket.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: mlflow
spec:
  replicas: 1
  selector:
    matchLabels: {app: mlflow}
  template:
    metadata:
      labels: {app: mlflow}
    spec:
      enableServiceLinks: false # Kubernetes would set MLFLOW_PORT to a URL
      securityContext: {runAsNonRoot: true}
      containers:
        - name: mlflow
          image: registry.example.com/gpan:0.4.0
          command: [mlflow, server]
          args:
            - --app-name=basic-auth
            - --host=0.0.0.0
            - --port=5000
            - --workers=2
            - --backend-store-uri=postgresql+psycopg2://mlflow@postgres:5432/mlflow
            - --artifacts-destination=s3://your-bucket/mlflow
          env:
            - name: MLFLOW_SERVER_ALLOWED_HOSTS
              value: mlflow:5000,localhost:*,127.0.0.1:*
            - name: MLFLOW_SERVER_ENABLE_JOB_EXECUTION
              value: "false"
            - name: MLFLOW_AUTH_CONFIG_PATH
              value: /auth/auth.ini
            - name: MLFLOW_FLASK_SERVER_SECRET_KEY
              valueFrom:
                secretKeyRef: {name: mlflow-server, key: secret-key}
            - name: MLFLOW_AUTH_ADMIN_PASSWORD
              valueFrom:
                secretKeyRef: {name: mlflow-server, key: admin-password}
            - name: PGPASSWORD # so that no URI, and so no log, holds it
              valueFrom:
                secretKeyRef: {name: mlflow-server, key: postgres-password}
          envFrom:
            - secretRef: {name: object-store}
          ports:
            - containerPort: 5000
          readinessProbe:
            httpGet: {path: /health, port: 5000}
          resources:
            requests: {cpu: 500m, memory: 2Gi}
            limits: {memory: 2Gi}
          volumeMounts:
            - {name: auth, mountPath: /auth, readOnly: true}
      volumes:
        - name: auth
          configMap: {name: mlflow-auth}
---
apiVersion: v1
kind: Service
metadata:
  name: mlflow
spec:
  selector: {app: mlflow}
  ports:
    - port: 5000
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: postgres
spec:
  serviceName: postgres
  selector:
    matchLabels: {app: postgres}
  template:
    metadata:
      labels: {app: postgres}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 999, fsGroup: 999}
      containers:
        - name: postgres
          image: postgres:17
          env:
            - {name: POSTGRES_USER, value: mlflow}
            - {name: PGDATA, value: /data/pg}
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef: {name: mlflow-server, key: postgres-password}
          readinessProbe:
            exec:
              command: [pg_isready, --username=mlflow]
          resources:
            requests: {cpu: 250m, memory: 1Gi}
            limits: {memory: 1Gi}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: postgres
spec:
  clusterIP: None
  selector: {app: postgres}
  ports:
    - port: 5432
