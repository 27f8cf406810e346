freezes:
  - {name: year-end, from: 2026-12-20, to: 2027-01-03, timezone: UTC, selector: env=prod, streams: [x, y]}
rollouts:
  - {name: bookies, version: 4.17.2, driver: {statefulSet: {namespace: shop, name: cart}}}
clusters:
  - {name: one, kubeconfig: kubeconfig.yaml, context: dev-eu, labels: {env: dev}}
