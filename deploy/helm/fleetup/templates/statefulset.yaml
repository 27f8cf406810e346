{{- $name := include "fleetup.fullname" . -}}
{{- $scheme := include "fleetup.scheme" . | upper -}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "fleetup.metadata" (dict "root" .) | nindent 2 }}
spec:
  # One daemon owns a store. A StatefulSet, unlike a Deployment, starts no pod while the last may still run.
  replicas: 1
  # With OrderedReady, a pod that never turned ready would hold up the update that mends it.
  podManagementPolicy: Parallel
  serviceName: {{ $name | quote }}
  selector:
    matchLabels:
      {{- include "fleetup.selectorLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "fleetup.labels" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      annotations:
        # Settings are read at start. The fleet file is followed, so it has no checksum here.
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
      {{- range $key := list "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" "affinity" "initContainers" }}
      {{- with get $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: fleetup
          image: {{ include "fleetup.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [run, --settings, /etc/fleetup/settings.toml]
          env:
            - name: KUBECONFIG
              value: /etc/fleetup/kubeconfigs/default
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
          # So that `kubectl describe pod` shows a mistake in the fleet file.
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            {{- toYaml .Values.securityContext | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/fleetup, readOnly: true}
            - {name: state, mountPath: /var/lib/fleetup}
            - {name: home, mountPath: /home/fleetup}
            - {name: tmp, mountPath: /tmp}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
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
              {{- with .Values.tls.secret }}
              - secret:
                  name: {{ quote . }}
                  items: [{key: tls.crt, path: tls/tls.crt}, {key: tls.key, path: tls/tls.key}]
              {{- end }}
        # Credential plugins cache tokens here, so it stays off the node's disk.
        - name: home
          emptyDir: {medium: Memory, sizeLimit: 64Mi}
        - name: tmp
          emptyDir: {}
        {{- with .Values.persistence.existingClaim }}
        - name: state
          persistentVolumeClaim:
            claimName: {{ quote . }}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
  {{- if not .Values.persistence.existingClaim }}
  volumeClaimTemplates:
    # This cannot be changed later, so it has no label with a version.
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
