{{- if .Values.networkPolicy.enabled -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "fleetup.metadata" (dict "root" .) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "fleetup.selectorLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  {{- /* A rule with no peers would let everyone in. */}}
  {{- with .Values.networkPolicy.from }}
  ingress:
    - ports: [{port: 9480}]
      from:
        {{- toYaml . | nindent 8 }}
  {{- end }}
{{- end }}
