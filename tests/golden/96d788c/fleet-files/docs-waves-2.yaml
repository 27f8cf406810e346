rollouts:
  - name: bookies
    driver: {statefulSet: {namespace: shop, name: cart}}
    version: 4.19.5
    via: [4.17.40, 4.18.30]
clusters:
  - {name: one, kubeconfig: kubeconfig.yaml, context: dev-eu, labels: {env: dev}}
