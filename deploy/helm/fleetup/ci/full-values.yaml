# Enables every feature, with the store in SQLite.
image:
  repository: registry.example.com/fleetup
  digest: sha256:0000000000000000000000000000000000000000000000000000000000000000
imagePullSecrets: [{name: registry}]

# This fleet file names only the kubeconfig in the ConfigMap, so that `fleetup check` needs no Secret.
fleet: |
  clusters:
    - {name: local, kubeconfig: in-cluster.kubeconfig, labels: {env: dev}}
  freezes:
    - {name: year-end, from: 2026-12-20, to: 2027-01-03, timezone: UTC, streams: [x, y]}
  rollouts:
    - name: web
      version: 1.30
      driver:
        statefulSet: {namespace: "web-{{ cluster.labels.env }}", name: nginx}

kubeconfigs:
  default: {secret: fleet-kubeconfig}
  prod: {secret: prod-kubeconfig, key: value}
tokens:
  on-call: {role: operator, secret: fleetup-on-call}
  wallboard: {role: viewer, secret: fleetup-tokens, key: wallboard}
tls: {secret: fleetup-tls}
probeInterval: 30s
inventoryInterval: 1h
logFormat: text
retention: 30d
execPlugins: [aws eks get-token]

persistence: {storageClass: fast, accessMode: ReadWriteOncePod, size: 10Gi}
serviceAccount:
  annotations: {eks.amazonaws.com/role-arn: "arn:aws:iam::111122223333:role/fleetup"}
service:
  port: 443
  annotations: {example.com/owner: platform}
ingress:
  enabled: true
  className: internal
  annotations: {example.com/backend-protocol: HTTPS}
  host: fleetup.example.com
  tlsSecret: fleetup-ingress-tls
networkPolicy:
  enabled: true
  from:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

serviceMonitor:
  enabled: true
  labels: {release: monitoring}
  tlsConfig:
    serverName: fleetup.example.com
    ca:
      secret: {name: fleetup-tls, key: ca.crt}
prometheusRule:
  enabled: true
  labels: {release: monitoring}
dashboards:
  enabled: true
  annotations: {grafana_folder: fleetup}

extraEnv:
  - name: SLACK_WEBHOOK_URL
    valueFrom:
      secretKeyRef: {name: slack, key: url}
extraEnvFrom:
  - configMapRef: {name: proxy}
extraVolumes:
  - name: webhook
    secret: {secretName: webhook}
extraVolumeMounts:
  - {name: webhook, mountPath: /run/secrets/webhook, readOnly: true}
initContainers:
  - name: version
    image: registry.example.com/fleetup:0.1.0
    args: [--version]
    securityContext:
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}

podLabels: {team: platform}
podAnnotations: {example.com/owner: platform}
priorityClassName: system-cluster-critical
nodeSelector: {kubernetes.io/os: linux}
tolerations: [{key: dedicated, value: platform, effect: NoSchedule}]
affinity:
  nodeAffinity:
    preferredDuringSchedulingIgnoredDuringExecution:
      - weight: 1
        preference:
          matchExpressions: [{key: pool, operator: In, values: [platform]}]
externalUrl: https://fleetup.example.com
oidc:
  issuer: https://sso.example.com
  clientId: fleetup
  clientSecret: {secret: fleetup-sso}
  groupsClaim: roles
issuers:
  github: {issuer: https://token.actions.githubusercontent.com, audience: fleetup}
grants:
  - {claims: {roles: [shop, sre], example.com/active: true}, role: operator, rollouts: [shop-*], clusters: env=dev}
  - {issuer: github, claims: {repository_id: "123456"}, role: operator, verbs: [approve]}
