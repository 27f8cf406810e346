rollouts:
  - name: kubernetes
    version: 1.34.3
    via: [1.33.4]
    driver:
      clusterApi: {management: hub, namespace: fleet, name: "{{ cluster.name }}"}
    selector: name!=hub
    overrides:
      - selector: distribution=k3s
        driver: {systemUpgrade: {}}
        version: v1.34.3+k3s1
        via: [v1.33.4+k3s1]
      - selector: distribution=aks
        driver:
          command: {upgrade: [az, aks, upgrade, --yes, -g, fleet, -n, "{{ cluster.name }}", -k, "{{ to }}"]}
    waves:
      - {name: canary, selector: env=dev, soak: 1d}
      - {name: prod, maxConcurrent: 10%}
clusters:
  - {name: one, kubeconfig: kubeconfig.yaml, context: dev-eu, labels: {env: dev, distribution: k3s}}
