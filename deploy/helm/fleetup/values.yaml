# Build the Dockerfile, push the image where your cluster can pull it, and name it here.
image:
  repository: fleetup
  tag: ""                  # default: the chart's appVersion
  digest: ""               # takes precedence over the tag
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The fleet file: --set-file fleet=fleet.yaml. A change needs no restart.
# The value is a string, because Helm would read `version: 1.30` as 1.3, and the stream `y` as true.
fleet: |
  clusters:
    - {name: local, kubeconfig: in-cluster.kubeconfig}
# Instead of `fleet`: your own ConfigMap, with the key fleet.yaml.
existingFleetConfigMap: ""
# Instead of `fleet`: a repository, which a second container fetches. Its fleet file has to name kubeconfigs by their
# full paths, as in /etc/fleetup/kubeconfigs/NAME.
fleetRepository:
  url: ""
  branch: main
  path: fleet.yaml         # a file or a folder in the repository
  intervalSeconds: 30
  token: {secret: "", key: token}   # for HTTPS
  sshSecret: ""            # for SSH: a Secret with the keys `identity` and `known_hosts`
  resources:
    requests: {cpu: 10m, memory: 32Mi}
    limits: {memory: 512Mi}

# Secrets with kubeconfigs. The fleet file refers to each as kubeconfigs/NAME.
# The entry `default` is used by clusters that do not name a kubeconfig.
kubeconfigs: {}
#  default: {secret: fleet-kubeconfig}      # the key is `kubeconfig`, unless given
#  prod: {secret: prod-kubeconfig, key: value}

# Mounts the service account's token, and in-cluster.kubeconfig for the fleet file to use. Its context is `local`.
# The chart grants the account nothing: `fleetup rbac` prints what your fleet file needs.
inCluster: true

# The API's tokens, by name, from Secrets. They are read at start.
# Without tokens, the daemon generates an operator token. With PostgreSQL, at least one token is required.
tokens: {}
#  on-call: {role: operator, secret: fleetup-tokens, key: on-call}   # the key is `token`, unless given
#  shop-ci: {role: operator, secret: shop-ci, rollouts: [shop-*], clusters: env=dev, verbs: [approve]}

# Where people open the page, for signing in and for links in notifications. Default: the ingress's host, if it has TLS.
externalUrl: ""

# The provider that people sign in with. The other keys are scopes, nameClaim, groupsClaim, lifetime and caFile.
oidc: {}
#  issuer: https://sso.example.com
#  clientId: fleetup
#  clientSecret: {secret: fleetup-sso}      # the key is `client-secret`, unless given

# The issuers of machines' tokens, by name. The other keys are keysUrl, caFile and tokenFile.
issuers: {}
#  github: {issuer: https://token.actions.githubusercontent.com, audience: fleetup}

# Who may do what. A grant with no `issuer` is for people. Put numbers in quotes.
grants: []
#  - {claims: {groups: shop}, role: operator, rollouts: [shop-*]}
#  - {issuer: github, claims: {repository_id: "123456"}, role: viewer}

tls:
  secret: ""               # of type kubernetes.io/tls; if set, the daemon serves HTTPS only

probeInterval: 60s
# How often to read the inventory, such as 1h. Its metrics and the end-of-life alert need this.
inventoryInterval: ""
logFormat: json
retention: 90d             # how long routine events are kept
auditRetention: 400d       # how long attempts, steering and edits are kept, for `fleetup report`
execPlugins: []            # the plugins that a hub's Secrets may run, such as "aws eks get-token"

# More than 1 needs PostgreSQL. One replica is the leader, and the others are standbys.
replicas: 1

# With url.secret, the store is in PostgreSQL and there is no claim. The URL and the password are read at start.
postgres:
  url: {secret: "", key: url}             # postgres://user:password@host:5432/database, which must exist
  password: {secret: "", key: password}   # if the URL has none
  ca: {secret: "", key: ca.crt}           # with it, sslmode is verify-full; `require` in the URL checks only the authority

# The SQLite store. Its claim outlives the release. These values are immutable; to grow the volume, edit the claim.
persistence:
  existingClaim: ""
  storageClass: ""         # default: the cluster's. SQLite needs a block device or a local disk, not NFS
  accessMode: ReadWriteOnce   # or ReadWriteOncePod, where the CSI driver has it
  size: 2Gi

serviceAccount:
  create: true
  name: ""                 # default: the name of the chart's other objects
  annotations: {}          # for workload identity, such as eks.amazonaws.com/role-arn

service:
  type: ClusterIP
  port: 9480
  annotations: {}

# /metrics needs no token and names your clusters, so keep this on a private network.
ingress:
  enabled: false
  className: ""
  annotations: {}
  host: ""
  tlsSecret: ""

# Without `tls` or `ingress.tlsSecret`, tokens are accepted only through a port-forward. Set this if something else in
# front of the daemon terminates TLS, such as a load balancer or a service mesh.
behindTlsProxy: false

# Lets only the peers in `from` reach the daemon. An empty list blocks all ingress. Egress is not restricted.
networkPolicy:
  enabled: false
  from: []

# These two need the Prometheus Operator. `labels` are for its selectors.
serviceMonitor:
  enabled: false
  labels: {}
  interval: 30s
  tlsConfig: {}            # needed with tls.secret: the CA, and a serverName that the certificate has
prometheusRule:
  enabled: false
  labels: {}

# A ConfigMap for Grafana's sidecar.
dashboards:
  enabled: false
  namespace: ""            # default: the release's
  labels: {grafana_dashboard: "1"}
  annotations: {}

# Memory grows with the fleet. There is no CPU limit, because throttling would make requests time out.
resources:
  requests: {cpu: 100m, memory: 128Mi}
  limits: {memory: 1Gi}

# These meet the Pod Security Standard `restricted`. On OpenShift the three IDs are omitted, so that OpenShift assigns them.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

# For the secrets of notifications and checks, proxies, and credential plugins. Mount outside /etc/fleetup.
extraEnv: []
extraEnvFrom: []
extraVolumes: []
extraVolumeMounts: []
initContainers: []

podLabels: {}
podAnnotations: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}               # replicas prefer different nodes, unless this has a podAntiAffinity

fullnameOverride: ""
