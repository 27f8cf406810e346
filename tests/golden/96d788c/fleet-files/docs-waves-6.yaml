rollouts:
  - name: bookies
    version: 4.17.2
    driver: {statefulSet: {namespace: shop, name: cart}}
    exempt: {freezes: [year-end], windows: [eu], version: 4.17.2, reason: CVE-2027-0001}
windows: [{name: eu, always: true}]
freezes: [{name: year-end, from: 2026-12-20, to: 2027-01-03, timezone: UTC}]
clusters:
  - {name: one, kubeconfig: kubeconfig.yaml, context: dev-eu, labels: {env: dev}}
