# Runs rayjob.yaml every night. KubeRay's own RayCronJob has no concurrency policy, so this is a plain
# CronJob that lasts as long as the RayJob does, and fails when it fails.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: gpan-nightly
spec:
  schedule: "0 2 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 3600
  jobTemplate:
    spec:
      backoffLimit: 0
      activeDeadlineSeconds: 45000 # longer than the RayJob's two attempts
      template:
        spec:
          serviceAccountName: gpan-nightly
          restartPolicy: Never
          securityContext: {runAsNonRoot: true, runAsUser: 1000}
          containers:
            - name: submit
              image: alpine/kubectl:1.34.1
              command:
                - sh
                - -euc
                - |
                  # One fixed name: the last night's RayJob is gone, pods and all, before the next exists.
                  kubectl delete rayjob gpan-retrain --ignore-not-found --cascade=foreground
                  kubectl create -f /job/rayjob.yaml
                  while sleep 30; do
                    case "$(kubectl get rayjob gpan-retrain -o 'jsonpath={.status.jobDeploymentStatus}')" in
                      Complete | Failed | ValidationFailed) break ;;
                    esac
                  done
                  test "$(kubectl get rayjob gpan-retrain -o 'jsonpath={.status.jobStatus}')" = SUCCEEDED
              volumeMounts:
                - {name: job, mountPath: /job}
          volumes:
            - name: job
              configMap: {name: gpan-rayjob}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpan-nightly
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpan-nightly
rules:
  - apiGroups: [ray.io]
    resources: [rayjobs]
    verbs: [create, delete, get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpan-nightly
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpan-nightly}
subjects:
  - {kind: ServiceAccount, name: gpan-nightly}
