apiVersion: apps/v1
kind: Deployment
metadata:
  name: cmde-executor
spec:
  replicas: 4
  selector:
    matchLabels: {app: cmde-executor}
  template:
    metadata:
      labels: {app: cmde-executor}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 40
      securityContext: {runAsNonRoot: true, runAsUser: 10000, fsGroup: 10000, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: executor
          image: cmde
          # On nodes before Linux 6.12 it may ask for --unconfined, which lets jobs read its token.
          args: [executor, --temporary, --take-calls, --slots=2, --memory=3G]
          securityContext: {allowPrivilegeEscalation: false}
          env:
            - name: CMDE_TOKEN
              valueFrom:
                secretKeyRef: {name: cmde-tokens, key: executor}
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 4Gi}
