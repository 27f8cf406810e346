rollouts:
  - name: bookies
    version: 4.17.2
    driver:
      bookkeeper: {namespace: pravega, name: bookkeeper}
clusters:
  - {name: one, kubeconfig: kubeconfig.yaml, context: dev-eu, labels: {env: dev}}
