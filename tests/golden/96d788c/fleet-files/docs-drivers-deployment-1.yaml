rollouts:
  - name: bookies
    version: 4.17.2
    driver:
      deployment: {namespace: shop, name: cart, container: cart}
clusters:
  - {name: one, kubeconfig: kubeconfig.yaml, context: dev-eu, labels: {env: dev}}
