apiVersion: v1
kind: Service
metadata: {name: web}
spec:
  clusterIP: None
  selector: {app: web}
  ports: [{port: 8080}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: web}
spec:
  maxUnavailable: 1
  selector: {matchLabels: {app: web}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: web}
spec:
  serviceName: web
  replicas: @REPLICAS@
  selector: {matchLabels: {app: web}}
  # Not the default, so that restoring the strategy differs from dropping it.
  updateStrategy: {type: RollingUpdate, rollingUpdate: {partition: 1}}
  template:
    metadata: {labels: {app: web}}
    spec:
      # There is one node, and no scheduler.
      nodeName: node
      dnsPolicy: Default
      enableServiceLinks: false
      terminationGracePeriodSeconds: 5
      containers:
        - name: web
          image: "@IMAGE@"
          imagePullPolicy: Never
          env: [{name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}]
          readinessProbe: {httpGet: {port: 8080}, periodSeconds: 1, timeoutSeconds: 2}
          # The pod keeps serving until clients have seen that it is terminating.
          lifecycle: {preStop: {sleep: {seconds: 2}}}
