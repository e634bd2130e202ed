apiVersion: v1
kind: Service
metadata:
  name: cmde-dispatcher
spec:
  selector: {app: cmde-dispatcher}
  ports:
    - {name: tls, port: 7000, protocol: TCP}
    - {name: quic, port: 7000, protocol: UDP}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: cmde-dispatcher
spec:
  serviceName: cmde-dispatcher
  replicas: 1
  selector:
    matchLabels: {app: cmde-dispatcher}
  template:
    metadata:
      labels: {app: cmde-dispatcher}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 10
      securityContext: {runAsNonRoot: true, runAsUser: 10000, fsGroup: 10000, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: dispatcher
          image: cmde
          args: [dispatcher, --state=/state/cmde, "--listen=0.0.0.0:7000", "--advertise=cmde-dispatcher:7000"]
          securityContext: {allowPrivilegeEscalation: false}
          env:
            - {name: CMDE_CLUSTER, value: /state/cmde}
          volumeMounts:
            - {name: state, mountPath: /state}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
