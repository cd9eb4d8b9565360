# kubectl apply -k cluster/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: gpan
resources: [network.yaml, mlflow.yaml, schedule.yaml, events.yaml, server.yaml]
configMapGenerator:
  - name: gpan-rayjob
    files: [rayjob.yaml]
  - name: mlflow-auth
    files: [auth.ini]
