{{/* At most 52 characters, since a StatefulSet puts its name and a hash into a label. */}}
{{- define "fleetup.fullname" -}}
{{- $name := ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) (contains .Chart.Name .Release.Name) -}}
{{- .Values.fullnameOverride | default $name | trunc 52 | trimSuffix "-" -}}
{{- end }}

{{- define "fleetup.selectorLabels" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "fleetup.labels" -}}
{{ include "fleetup.selectorLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" | trunc 63 | trimSuffix "-" }}
{{- end }}

{{/* An object's metadata. It takes `root`, and optionally `name`, `namespace`, `labels` and `annotations`. */}}
{{- define "fleetup.metadata" -}}
name: {{ .name | default (include "fleetup.fullname" .root) | quote }}
namespace: {{ .namespace | default .root.Release.Namespace | quote }}
labels:
  {{- merge (include "fleetup.labels" .root | fromYaml) (.labels | default dict) | toYaml | nindent 2 }}
{{- with .annotations }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "fleetup.serviceAccountName" -}}
{{- .Values.serviceAccount.name | default (ternary (include "fleetup.fullname" .) "default" .Values.serviceAccount.create) -}}
{{- end }}

{{- define "fleetup.image" -}}
{{- with .Values.image -}}
{{ .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ .tag | default $.Chart.AppVersion }}{{ end }}
{{- end -}}
{{- end }}

{{- define "fleetup.scheme" -}}
{{ if .Values.tls.secret }}https{{ else }}http{{ end }}
{{- end }}

{{/* OpenShift refuses a pod that picks its own ids. */}}
{{- define "fleetup.podSecurityContext" -}}
{{- if .Capabilities.APIVersions.Has "security.openshift.io/v1" -}}
{{- omit .Values.podSecurityContext "runAsUser" "runAsGroup" "fsGroup" | toYaml -}}
{{- else -}}
{{- toYaml .Values.podSecurityContext -}}
{{- end -}}
{{- end }}

{{/* Replicas prefer different nodes, unless the values have a podAntiAffinity of their own. */}}
{{- define "fleetup.affinity" -}}
{{- $affinity := deepCopy (.Values.affinity | default dict) -}}
{{- if and (gt (int .Values.replicas) 1) (not (hasKey $affinity "podAntiAffinity")) -}}
{{- $peers := dict "matchLabels" (include "fleetup.selectorLabels" . | fromYaml) -}}
{{- $apart := dict "weight" 100 "podAffinityTerm" (dict "topologyKey" "kubernetes.io/hostname" "labelSelector" $peers) -}}
{{- $_ := set $affinity "podAntiAffinity" (dict "preferredDuringSchedulingIgnoredDuringExecution" (list $apart)) -}}
{{- end -}}
{{- toYaml $affinity -}}
{{- end }}

{{/* Paths are relative to /etc/fleetup, where the settings file is mounted. */}}
{{- define "fleetup.settings" -}}
fleet = {{ ternary "fleet.yaml" (print "/var/lib/fleet/current/" .Values.fleetRepository.path) (empty .Values.fleetRepository.url) | quote }}
{{- if not .Values.postgres.url.secret }}
state = "/var/lib/fleetup/state"
{{- end }}
retention = {{ .Values.retention | quote }}
audit_retention = {{ .Values.auditRetention | default .Values.retention | quote }}
{{- with include "fleetup.externalUrl" . }}
external_url = {{ quote . }}
{{- end }}
{{- with .Values.execPlugins }}
exec_plugins = {{ toJson . }}
{{- end }}
listen = "0.0.0.0:9480"
probe_interval = {{ .Values.probeInterval | quote }}
{{- with .Values.inventoryInterval }}
inventory_interval = {{ quote . }}
{{- end }}
log_format = {{ .Values.logFormat | quote }}
{{- if or .Values.behindTlsProxy (and .Values.ingress.enabled .Values.ingress.tlsSecret) }}
behind_tls_proxy = true
{{- end }}
{{- if .Values.tls.secret }}

[tls]
cert_file = "/etc/fleetup/tls/tls.crt"
key_file = "/etc/fleetup/tls/tls.key"
{{- end }}
{{- range $name, $token := .Values.tokens }}

[[tokens]]
name = {{ $name | quote }}
role = {{ $token.role | quote }}
file = "tokens/{{ $name }}"
{{- include "fleetup.scope" $token }}
{{- end }}
{{- with .Values.oidc }}

[oidc]
issuer = {{ quote .issuer }}
client_id = {{ quote .clientId }}
{{- if .clientSecret }}
client_secret_file = "oidc/client-secret"
{{- end }}
{{- range $key, $value := omit . "issuer" "clientId" "clientSecret" }}
{{ snakecase $key }} = {{ toJson $value }}
{{- end }}
{{- end }}
{{- range $name, $issuer := .Values.issuers }}

[[issuers]]
name = {{ quote $name }}
{{- range $key, $value := $issuer }}
{{ snakecase $key }} = {{ toJson $value }}
{{- end }}
{{- end }}
{{- range .Values.grants }}

[[grants]]
role = {{ quote .role }}
{{- with .issuer }}
issuer = {{ quote . }}
{{- end }}
{{- range $claim, $value := .claims }}
claims.{{ toJson $claim }} = {{ toJson $value }}
{{- end }}
{{- include "fleetup.scope" . }}
{{- end }}
{{- end }}

{{/* An empty key is kept, so that the daemon refuses it and does not take it for "everything". */}}
{{- define "fleetup.scope" -}}
{{- range $key, $value := pick . "rollouts" "clusters" "verbs" }}
{{ $key }} = {{ toJson $value }}
{{- end }}
{{- end }}

{{- define "fleetup.externalUrl" -}}
{{- if .Values.externalUrl -}}
{{ .Values.externalUrl }}
{{- else if and .Values.ingress.enabled .Values.ingress.host .Values.ingress.tlsSecret -}}
https://{{ .Values.ingress.host }}
{{- else if .Values.oidc -}}
{{ fail "oidc needs externalUrl, or an ingress with a host and a tlsSecret" }}
{{- end -}}
{{- end }}
