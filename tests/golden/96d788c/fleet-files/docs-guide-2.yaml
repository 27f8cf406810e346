rollouts:
  - name: cart
    version: 1.1.0
    driver:
      statefulSet: {namespace: shop, name: cart}
    rollback: auto
    waves:
      - {name: canary, selector: env=dev, soak: 1m}
      - {name: prod, approval: true, maxConcurrent: 25%, maxDeferred: 1}
clusters:
  - {name: one, kubeconfig: kubeconfig.yaml, context: dev-eu, labels: {env: dev}}
