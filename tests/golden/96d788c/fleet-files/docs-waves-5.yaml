limits:
  - {per: region, maxConcurrent: 2}
rollouts:
  - {name: bookies, version: 4.17.2, driver: {statefulSet: {namespace: shop, name: cart}}}
clusters:
  - {name: one, kubeconfig: kubeconfig.yaml, context: dev-eu, labels: {env: dev}}
