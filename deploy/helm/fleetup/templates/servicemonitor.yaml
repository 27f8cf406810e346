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
        # The alert rules expect this job name, regardless of the release's name.
        - {action: replace, targetLabel: job, replacement: fleetup}
        {{- if .Values.postgres.url.secret }}
        # Each replica is a separate instance.
        - {action: replace, targetLabel: instance, sourceLabels: [__meta_kubernetes_namespace, __meta_kubernetes_pod_name], separator: /}
        {{- else }}
        # Replaces the pod's address, so that series and alerts continue across a restart.
        - {action: replace, targetLabel: instance, replacement: {{ printf "%s/%s" .Release.Namespace (include "fleetup.fullname" .) | quote }}}
        {{- end }}
{{- end }}
