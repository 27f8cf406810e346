rollouts:
  - name: bookies
    version: 4.17.2
    driver: {statefulSet: {namespace: shop, name: cart}}
    waves:
      - {name: canary, selector: env=dev, soak: 1h}
      - {name: prod, approval: true, maxConcurrent: 25%}
clusters:
  - {name: one, kubeconfig: kubeconfig.yaml, context: dev-eu, labels: {env: dev}}
