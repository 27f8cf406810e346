rollouts:
  - name: bookies
    version: 1.7.0+k8s-1.29
    driver:
      embeddedCluster:
        config: {unsupportedOverrides: {k0s: "…"}}
    checks:
      - workloads: {namespace: kotsadm, deployments: [my-app]}   # the app has to be ready first
clusters:
  - {name: one, kubeconfig: kubeconfig.yaml, context: dev-eu, labels: {env: dev}}
