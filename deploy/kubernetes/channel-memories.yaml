apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: cmde-channel-memory
spec:
  serviceName: cmde-channel-memory
  replicas: 2
  selector:
    matchLabels: {app: cmde-channel-memory}
  template:
    metadata:
      labels: {app: cmde-channel-memory}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 40
      securityContext: {runAsNonRoot: true, runAsUser: 10000, fsGroup: 10000, fsGroupChangePolicy: OnRootMismatch}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: cmde-channel-memory}
      containers:
        - name: channel-memory
          image: cmde
          args: [channel-memory, --state=/state/cmde]
          securityContext: {allowPrivilegeEscalation: false}
          env:
            - name: CMDE_TOKEN
              valueFrom:
                secretKeyRef: {name: cmde-tokens, key: channel-memory}
          volumeMounts:
            - {name: state, mountPath: /state}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
