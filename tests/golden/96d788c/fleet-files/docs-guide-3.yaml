windows:
  - {name: dev, selector: env=dev, always: true}
  - {name: eu, selector: "env=prod, region=eu", days: [Mon, Tue, Wed, Thu], from: "22:00", to: "04:00", timezone: Europe/Berlin}
  - {name: us, selector: "env=prod, region=us", days: [Mon, Tue, Wed, Thu], from: "22:00", to: "04:00", timezone: America/New_York}
freezes:
  - {name: sale, from: 2027-11-25, to: 2027-11-29, timezone: America/New_York, selector: env=prod}
limits:
  - {per: region, maxConcurrent: 2}
rollouts:
  - {name: bookies, version: 4.17.2, driver: {statefulSet: {namespace: shop, name: cart}}}
clusters:
  - {name: one, kubeconfig: kubeconfig.yaml, context: dev-eu, labels: {env: dev}}
