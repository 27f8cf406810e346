rollouts:
  - name: bookies
    version: 4.17.2
    driver: {statefulSet: {namespace: shop, name: cart}}
    checks:
      - workloads: {name: calico, namespace: calico-system, daemonSets: [calico-node], deployments: [calico-typha]}
clusters:
  - {name: one, kubeconfig: kubeconfig.yaml, context: dev-eu, labels: {env: dev}}
