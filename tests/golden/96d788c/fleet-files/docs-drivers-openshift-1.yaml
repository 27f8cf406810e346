rollouts:
  - name: openshift
    version: 4.19.5
    driver:
      openshift: {channel: stable-4.19}
    checks:
      - alerts: {}   # no critical alert in the cluster's own Prometheus
clusters:
  - {name: one, kubeconfig: kubeconfig.yaml, context: dev-eu, labels: {env: dev}}
