rollouts:
  - name: bookies
    version: 14.8.0
    driver:
      kubeblocks: {namespace: db, name: orders, components: [postgresql]}
clusters:
  - {name: one, kubeconfig: kubeconfig.yaml, context: dev-eu, labels: {env: dev}}
