apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: cmde-checkpoint-server
spec:
  serviceName: cmde-checkpoint-server
  replicas: 2
  selector:
    matchLabels: {app: cmde-checkpoint-server}
  template:
    metadata:
      labels: {app: cmde-checkpoint-server}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 40
      securityContext: {runAsNonRoot: true, runAsUser: 10000, fsGroup: 10000, fsGroupChangePolicy: OnRootMismatch}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: cmde-checkpoint-server}
      containers:
        - name: checkpoint-server
          image: cmde
          args: [checkpoint-server, --state=/state/cmde]
          securityContext: {allowPrivilegeEscalation: false}
          env:
            - name: CMDE_TOKEN
              valueFrom:
                secretKeyRef: {name: cmde-tokens, key: checkpoint-server}
          volumeMounts:
            - {name: state, mountPath: /state}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 200Gi}
