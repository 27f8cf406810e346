{{- if .Values.dashboards.enabled -}}
{{- $files := .Files.Glob "files/dashboards/*.json" -}}
{{- if not $files -}}
{{- fail "files/dashboards is empty; the chart needs a checkout with symlinks" -}}
{{- end -}}
{{- $name := printf "%s-dashboards" (include "fleetup.fullname" .) -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "fleetup.metadata" (merge (dict "root" . "name" $name) .Values.dashboards) | nindent 2 }}
data:
  {{- /* The sidecar writes every chart's keys into one folder, hence the prefix. */}}
  {{- range $path, $_ := $files }}
  fleetup-{{ base $path }}: |
    {{- $.Files.Get $path | trim | nindent 4 }}
  {{- end }}
{{- end }}
