rollouts:
  - name: bookies
    version: 4.20.2
    via: [4.19.5]
    driver:
      openshift: {channel: eus-4.20, controlPlaneOnly: true}
clusters:
  - {name: one, kubeconfig: kubeconfig.yaml, context: dev-eu, labels: {env: dev}}
