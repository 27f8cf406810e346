clusters:
  - {name: sim-1, kubeconfig: sim.yaml, labels: {env: dev, region: eu}}
  - {name: sim-2, kubeconfig: sim.yaml, labels: {env: prod, region: eu}}
  - {name: sim-3, kubeconfig: sim.yaml, labels: {env: prod, region: us}}
rollouts:
  - {name: bookies, version: 4.17.2, driver: {statefulSet: {namespace: shop, name: cart}}}
