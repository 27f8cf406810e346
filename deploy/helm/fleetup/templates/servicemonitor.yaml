{{- if .Values.serviceMonitor.enabled -}}
{{- if and .Values.tls.secret (not .Values.serviceMonitor.tlsConfig) -}}
{{- fail "with tls.secret, Prometheus needs serviceMonitor.tlsConfig to verify the daemon" -}}
{{- end -}}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "fleetup.metadata" (dict "root" . "labels" .Values.serviceMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "fleetup.selectorLabels" . | nindent 6 }}
  endpoints:
    - port: {{ include "fleetup.scheme" . }}
      scheme: {{ include "fleetup.scheme" . }}
      interval: {{ .Values.serviceMonitor.interval | quote }}
      {{- with .Values.serviceMonitor.tlsConfig }}
      tlsConfig:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      relabelings:
        # The alert rules know the daemon by this name, whatever the release is called.
        - {action: replace, targetLabel: job, replacement: fleetup}
        {{- if .Values.postgres.url.secret }}
        # Each replica is an instance of its own.
        - {action: replace, targetLabel: instance, sourceLabels: [__meta_kubernetes_namespace, __meta_kubernetes_pod_name], separator: /}
        {{- else }}
        # In place of the pod's address, so that series and alerts carry on across a restart.
        - {action: replace, targetLabel: instance, replacement: {{ printf "%s/%s" .Release.Namespace (include "fleetup.fullname" .) | quote }}}
        {{- end }}
{{- end }}
