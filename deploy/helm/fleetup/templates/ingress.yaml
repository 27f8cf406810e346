{{- if .Values.ingress.enabled -}}
{{- $host := required "ingress.host is needed" .Values.ingress.host -}}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "fleetup.metadata" (dict "root" . "annotations" .Values.ingress.annotations) | nindent 2 }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with .Values.ingress.tlsSecret }}
  tls:
    - hosts: [{{ quote $host }}]
      secretName: {{ quote . }}
  {{- end }}
  rules:
    - host: {{ quote $host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ include "fleetup.fullname" . | quote }}
                port:
                  name: {{ include "fleetup.scheme" . }}
{{- end }}
