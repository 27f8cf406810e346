rollouts:
  - name: bookies
    version: 4.17.2
    driver: {statefulSet: {namespace: shop, name: cart}}
    checks:
      - alerts: {url: "https://prometheus.{{ cluster.name }}.example.com", ignore: [Watchdog]}
      - promql: {url: https://thanos.example.com, query: 'cart:error_ratio{cluster="{{ cluster.name }}"}', max: 0.01}
      - http: {url: "https://cart.{{ cluster.name }}.example.com/version", contains: "{{ to }}", when: [after, soak]}
clusters:
  - {name: one, kubeconfig: kubeconfig.yaml, context: dev-eu, labels: {env: dev}}
