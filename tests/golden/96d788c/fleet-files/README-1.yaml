# fleet.yaml. Each name is a context in your kubeconfig.
clusters:
  - {name: dev-1, labels: {env: dev}}
  - {name: prod-1, labels: {env: prod}}
rollouts:
  - name: bookies
    version: 4.17.1
    driver:
      statefulSet: {namespace: pravega, name: bookie}
    rollback: auto
    waves:
      - {name: canary, selector: env=dev, soak: 1h}
      - {name: prod, approval: true, maxConcurrent: 25%}
