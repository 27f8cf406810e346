{{- if .Values.serviceAccount.create -}}
{{- $name := include "fleetup.serviceAccountName" . -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "fleetup.metadata" (dict "root" . "name" $name "annotations" .Values.serviceAccount.annotations) | nindent 2 }}
automountServiceAccountToken: false
{{- end }}
