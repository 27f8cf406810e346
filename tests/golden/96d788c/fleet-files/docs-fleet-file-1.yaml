discovery:
  - kubeconfig: {path: clusters/*.yaml, contexts: '(?<env>[a-z]+)-.*', labels: {team: storage}}
rollouts:
  - {name: bookies, version: 4.17.2, driver: {statefulSet: {namespace: shop, name: cart}}}
