apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "fleetup.metadata" (dict "root" .) | nindent 2 }}
data:
  settings.toml: |
    {{- include "fleetup.settings" . | nindent 4 }}
  {{- if .Values.fleetRepository.url }}
  {{- if .Values.existingFleetConfigMap }}
  {{- fail "set fleetRepository.url or existingFleetConfigMap, not both" }}
  {{- end }}
  sync-fleet.sh: |
    {{- .Files.Get "files/sync-fleet.sh" | trim | nindent 4 }}
  {{- else if not .Values.existingFleetConfigMap }}
  {{- $fleet := required "set fleet or existingFleetConfigMap" .Values.fleet }}
  {{- if and (not .Values.inCluster) (contains "in-cluster.kubeconfig" $fleet) }}
  {{- fail "the fleet file names in-cluster.kubeconfig, which needs inCluster: true" }}
  {{- end }}
  {{- dict "fleet.yaml" $fleet | toYaml | nindent 2 }}
  {{- end }}
  {{- if .Values.inCluster }}
  in-cluster.kubeconfig: |
    apiVersion: v1
    kind: Config
    clusters:
      - name: local
        cluster:
          server: https://kubernetes.default.svc
          certificate-authority: /var/run/secrets/kubernetes.io/serviceaccount/ca.crt
    users:
      - name: local
        user:
          tokenFile: /var/run/secrets/kubernetes.io/serviceaccount/token
    contexts:
      - name: local
        context: {cluster: local, user: local}
  {{- end }}
