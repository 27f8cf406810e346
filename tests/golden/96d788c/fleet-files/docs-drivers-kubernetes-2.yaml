rollouts:
  - name: bookies
    version: "1.33"
    driver: {command: {upgrade: [./upgrade]}}
    waive:
      - finding: removedApis
        selector: name=prod-1                                     # default: every cluster
        only: [flowschemas.v1beta3.flowcontrol.apiserver.k8s.io]  # nodes, budgets or APIs; default: any
        reason: the caller was retired in March
clusters:
  - {name: one, kubeconfig: kubeconfig.yaml, context: dev-eu, labels: {env: dev}}
