rollouts:
  - name: bookies
    version: 4.17.2
    driver: {statefulSet: {namespace: shop, name: cart}}
    checks:
      - command: {run: [./smoke-test, "{{ cluster.name }}"], timeout: 2m}
clusters:
  - {name: one, kubeconfig: kubeconfig.yaml, context: dev-eu, labels: {env: dev}}
