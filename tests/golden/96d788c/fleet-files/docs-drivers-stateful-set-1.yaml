rollouts:
  - name: bookies
    version: 4.17.2
    driver:
      statefulSet: {namespace: pravega, name: bookie, container: bookie}
clusters:
  - {name: one, kubeconfig: kubeconfig.yaml, context: dev-eu, labels: {env: dev}}
