windows:
  - {name: dev, selector: env=dev, always: true}
  - {name: eu, selector: region=eu, days: [Mon, Tue, Wed, Thu], from: "22:00", to: "04:00", timezone: Europe/Berlin}
  - {name: us, selector: region=us, cron: "0 2 * * SAT#2", duration: 4h, timezone: America/New_York}
rollouts:
  - {name: bookies, version: 4.17.2, driver: {statefulSet: {namespace: shop, name: cart}}}
clusters:
  - {name: one, kubeconfig: kubeconfig.yaml, context: dev-eu, labels: {env: dev}}
