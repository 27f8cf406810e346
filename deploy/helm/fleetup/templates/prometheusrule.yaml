{{- if .Values.prometheusRule.enabled -}}
{{- $groups := (.Files.Get "files/alerts.yml" | fromYaml).groups -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "fleetup.metadata" (dict "root" . "labels" .Values.prometheusRule.labels) | nindent 2 }}
spec:
  groups:
    {{- required "files/alerts.yml has no rules; the chart needs a checkout with symlinks" $groups | toYaml | nindent 4 }}
{{- end }}
