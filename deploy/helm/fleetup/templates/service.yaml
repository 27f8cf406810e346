{{- $scheme := include "fleetup.scheme" . -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "fleetup.metadata" (dict "root" . "annotations" .Values.service.annotations) | nindent 2 }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "fleetup.selectorLabels" . | nindent 4 }}
  ports:
    - name: {{ $scheme }}
      appProtocol: {{ $scheme }}
      port: {{ .Values.service.port }}
      targetPort: {{ $scheme }}
