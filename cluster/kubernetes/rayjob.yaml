# One retraining on a cluster of its own, with GPU workers that come and go. Needs KubeRay 1.6 or later.
# Edit the image, the data and the bucket. docs/operations.md lists the secrets.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: gpan-retrain
  namespace: gpan
spec:
  entrypoint: >-
    python /app/jobs/retrain.py shop --model gpan --data s3://your-bucket/clicks/
    --trials 16 --time-budget 4h --parallel 4 --gpus 1 --cpus 2 --storage s3://your-bucket/checkpoints
  shutdownAfterJobFinishes: true
  # At the deadline KubeRay deletes the pods without stopping the job, and tries no second time. So the search
  # has a time budget of its own, which leaves two hours for its last trials, the refit and the promotion.
  activeDeadlineSeconds: 21600
  backoffLimit: 1 # after any other failure, a second attempt resumes the first
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 120
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams:
        num-cpus: "0" # the head reads the data and tests the winner, and trains nothing
      template:
        spec:
          securityContext:
            runAsNonRoot: true
          containers:
            - name: ray-head
              image: registry.example.com/gpan:0.4.0
              env:
                - name: MLFLOW_TRACKING_URI
                  value: http://mlflow:5000
              envFrom:
                - secretRef:
                    name: mlflow-client
                - secretRef:
                    name: object-store
              resources:
                requests: {cpu: "4", memory: 16Gi}
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            securityContext:
              runAsNonRoot: true
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: registry.example.com/gpan:0.4.0
                env: # where GKE mounts the GPU's driver
                  - {name: LD_LIBRARY_PATH, value: /usr/local/nvidia/lib64}
                envFrom: # for checkpoints; workers never talk to MLflow
                  - secretRef:
                      name: object-store
                resources:
                  requests: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
