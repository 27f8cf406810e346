# A fleet of all matching contexts in the kubeconfig files. New contexts join without a restart.
discovery:
  - kubeconfig:
      path: kubeconfig*.yaml      # a file or a glob; default: the files that kubectl reads
      contexts: '(?<env>[a-z]+)-(?<region>[a-z]+)'   # named groups become labels
      labels: {team: storage}

rollouts:
  - name: redis
    version: 7.4.2
    selector: {env: dev}
    driver:
      statefulSet: {namespace: cache, name: redis}
