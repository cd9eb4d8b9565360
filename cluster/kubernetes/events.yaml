# The stream of live events that the server's replicas share. It lives in memory: see docs/live.md.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: valkey
spec:
  serviceName: valkey
  selector:
    matchLabels: {app: valkey}
  template:
    metadata:
      labels: {app: valkey}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 999, fsGroup: 999}
      containers:
        - name: valkey
          image: valkey/valkey:8
          # An event is on the disk before it is accepted, and a full server refuses new ones.
          args: [
            --dir, /data, --appendonly, "yes", --appendfsync, always, --save, "",
            --maxmemory, 3gb, --maxmemory-policy, noeviction, --requirepass, $(EVENTS_PASSWORD),
          ]
          env:
            - name: EVENTS_PASSWORD
              valueFrom:
                secretKeyRef: {name: gpan-server, key: events-password}
          readinessProbe:
            tcpSocket: {port: 6379}
          resources: # it forks to rewrite its journal
            requests: {cpu: 250m, memory: 4Gi}
            limits: {memory: 4Gi}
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
  name: valkey
spec:
  clusterIP: None
  selector: {app: valkey}
  ports:
    - port: 6379
