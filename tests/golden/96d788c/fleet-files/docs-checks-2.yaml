rollouts:
  - name: bookies
    version: 4.17.2
    driver: {statefulSet: {namespace: shop, name: cart}}
    checks:
      - tigera: {components: [calico, apiserver]}   # default: every TigeraStatus
clusters:
  - {name: one, kubeconfig: kubeconfig.yaml, context: dev-eu, labels: {env: dev}}
