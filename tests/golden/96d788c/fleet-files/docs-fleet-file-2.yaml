discovery:
  - clusterApi: {context: hub, selector: tier=gold}
  - argoCd: {context: gitops, labels: {source: argo}}
rollouts:
  - {name: bookies, version: 4.17.2, driver: {statefulSet: {namespace: shop, name: cart}}}
