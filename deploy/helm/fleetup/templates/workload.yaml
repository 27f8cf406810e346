{{- $name := include "fleetup.fullname" . -}}
{{- $scheme := include "fleetup.scheme" . | upper -}}
{{- $postgres := .Values.postgres.url.secret -}}
{{- if and (gt (int .Values.replicas) 1) (not $postgres) -}}
{{- fail "more than one replica needs PostgreSQL, because daemons cannot share SQLite: set postgres.url.secret" -}}
{{- end -}}
{{- if and $postgres (not .Values.tokens) -}}
{{- fail "with PostgreSQL the daemon makes no token of its own: name at least one in tokens" -}}
{{- end -}}
{{- if and (or .Values.postgres.password.secret .Values.postgres.ca.secret) (not $postgres) -}}
{{- fail "postgres.password and postgres.ca need postgres.url.secret" -}}
{{- end -}}
apiVersion: apps/v1
kind: {{ if $postgres }}Deployment{{ else }}StatefulSet{{ end }}
metadata:
  {{- include "fleetup.metadata" (dict "root" .) | nindent 2 }}
spec:
  replicas: {{ int .Values.replicas }}
  {{- if $postgres }}
  # A new pod is ready as a standby before an old pod stops, so a replica can always become the leader.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  {{- else }}
  # One daemon owns a SQLite store. A StatefulSet, unlike a Deployment, starts no pod while the previous pod may still run.
  # With OrderedReady, a pod that never turned ready would block the update that fixes it.
  podManagementPolicy: Parallel
  serviceName: {{ $name | quote }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "fleetup.selectorLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "fleetup.labels" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      annotations:
        # Settings are read only at startup. The daemon reloads the fleet file itself, so that needs no checksum here.
        checksum/settings: {{ include "fleetup.settings" . | sha256sum | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ include "fleetup.serviceAccountName" . | quote }}
      automountServiceAccountToken: {{ .Values.inCluster }}
      enableServiceLinks: false
      securityContext:
        {{- include "fleetup.podSecurityContext" . | nindent 8 }}
      {{- range $key := list "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" }}
      {{- with get $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- $git := .Values.fleetRepository }}
      {{- if or $git.url .Values.initContainers }}
      initContainers:
        {{- with .Values.initContainers }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
        {{- if $git.url }}
        - {{ include "fleetup.syncContainer" (dict "root" . "name" "fetch-fleet") | nindent 10 }}
        {{- end }}
      {{- end }}
      {{- with include "fleetup.affinity" . | fromYaml }}
      affinity:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: fleetup
          image: {{ include "fleetup.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [run, --settings, /etc/fleetup/settings.toml]
          {{- if $postgres }}
          # Read-only, so that a Secret without a URL stops the daemon, instead of giving each pod its own SQLite store.
          workingDir: /etc/fleetup
          {{- end }}
          env:
            - name: KUBECONFIG
              value: /etc/fleetup/kubeconfigs/default
            {{- range $variable, $source := dict "FLEETUP_STATE" .Values.postgres.url "PGPASSWORD" .Values.postgres.password }}
            {{- if $source.secret }}
            - name: {{ $variable }}
              valueFrom:
                secretKeyRef: {name: {{ quote $source.secret }}, key: {{ quote $source.key }}}
            {{- end }}
            {{- end }}
            {{- if .Values.postgres.ca.secret }}
            - {name: PGSSLMODE, value: verify-full}
            - {name: PGSSLROOTCERT, value: /etc/fleetup/postgres/ca.crt}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- with .Values.extraEnvFrom }}
          envFrom:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            - name: {{ lower $scheme }}
              containerPort: 9480
          # Five minutes, for a large fleet or a migration of the store.
          startupProbe:
            httpGet: {path: /healthz, port: {{ lower $scheme }}, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: {{ lower $scheme }}, scheme: {{ $scheme }}}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: {{ lower $scheme }}, scheme: {{ $scheme }}}
            timeoutSeconds: 5
          # So that `kubectl describe pod` shows an error in the fleet file.
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            {{- toYaml .Values.securityContext | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/fleetup, readOnly: true}
            {{- if not $postgres }}
            - {name: state, mountPath: /var/lib/fleetup}
            {{- end }}
            - {name: home, mountPath: /home/fleetup}
            - {name: tmp, mountPath: /tmp}
            {{- if $git.url }}
            - {name: fleet, mountPath: /var/lib/fleet, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
        {{- if $git.url }}
        - {{ include "fleetup.syncContainer" (dict "root" . "name" "sync-fleet" "interval" (int $git.intervalSeconds)) | nindent 10 }}
        {{- end }}
      volumes:
        - name: config
          projected:
            sources:
              - configMap:
                  name: {{ $name | quote }}
              {{- with .Values.existingFleetConfigMap }}
              - configMap:
                  name: {{ quote . }}
                  items: [{key: fleet.yaml, path: fleet.yaml}]
              {{- end }}
              {{- range $file, $source := .Values.kubeconfigs }}
              - secret:
                  name: {{ quote $source.secret }}
                  items: [{key: {{ $source.key | default "kubeconfig" | quote }}, path: kubeconfigs/{{ $file }}}]
              {{- end }}
              {{- range $file, $source := .Values.tokens }}
              - secret:
                  name: {{ quote $source.secret }}
                  items: [{key: {{ $source.key | default "token" | quote }}, path: tokens/{{ $file }}}]
              {{- end }}
              {{- with (.Values.oidc | default dict).clientSecret }}
              - secret:
                  name: {{ quote .secret }}
                  items: [{key: {{ .key | default "client-secret" | quote }}, path: oidc/client-secret}]
              {{- end }}
              {{- with .Values.tls.secret }}
              - secret:
                  name: {{ quote . }}
                  items: [{key: tls.crt, path: tls/tls.crt}, {key: tls.key, path: tls/tls.key}]
              {{- end }}
              {{- with .Values.postgres.ca.secret }}
              - secret:
                  name: {{ quote . }}
                  items: [{key: {{ quote $.Values.postgres.ca.key }}, path: postgres/ca.crt}]
              {{- end }}
              {{- with $git.token.secret }}
              - secret:
                  name: {{ quote . }}
                  items: [{key: {{ quote $git.token.key }}, path: repository/token}]
              {{- end }}
              {{- with $git.sshSecret }}
              - secret:
                  name: {{ quote . }}
                  items: [{key: identity, path: repository/identity}, {key: known_hosts, path: repository/known_hosts}]
              {{- end }}
        {{- if $git.url }}
        - name: fleet
          emptyDir: {}
        {{- end }}
        # Credential plugins cache tokens in this volume, so it is kept in memory.
        - name: home
          emptyDir: {medium: Memory, sizeLimit: 64Mi}
        - name: tmp
          emptyDir: {}
        {{- with and (not $postgres) .Values.persistence.existingClaim }}
        - name: state
          persistentVolumeClaim:
            claimName: {{ quote . }}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
  {{- if not (or $postgres .Values.persistence.existingClaim) }}
  volumeClaimTemplates:
    # The claim template is immutable, so it has no label with a version.
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: state
      spec:
        accessModes: [{{ .Values.persistence.accessMode }}]
        {{- with .Values.persistence.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ .Values.persistence.size | quote }}
  {{- end }}
