apiVersion: v1
kind: Namespace
metadata:
  name: gpan
---
# Only this namespace's pods reach each other; KubeRay's operator also reaches the Ray head's dashboard.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gpan-inside-only
spec:
  podSelector: {}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {}
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports:
        - port: 8265
