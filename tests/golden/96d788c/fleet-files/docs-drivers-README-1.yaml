rollouts:
  - name: bookies
    version: 4.17.2
    driver:
      kubeblocks: {namespace: "*", selector: engine=postgresql}   # "*" is every namespace
clusters:
  - {name: one, kubeconfig: kubeconfig.yaml, context: dev-eu, labels: {env: dev}}
