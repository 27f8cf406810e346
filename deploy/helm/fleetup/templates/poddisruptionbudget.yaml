{{- if gt (int .Values.replicas) 1 -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "fleetup.metadata" (dict "root" .) | nindent 2 }}
spec:
  maxUnavailable: 1
  # While the database is unavailable, no pod is ready. That must not block the drain of a node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "fleetup.selectorLabels" . | nindent 6 }}
{{- end }}
