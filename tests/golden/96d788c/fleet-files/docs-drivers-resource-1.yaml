rollouts:
  - name: bookies
    version: 4.17.2
    driver:
      resource:
        apiVersion: example.com/v1
        kind: Cache
        namespace: shop
        name: sessions
        field: spec.version
        running: self.status.version
        ready: self.status.conditions.exists(c, c.type == 'Ready' && c.status == 'True')
        done: self.status.updatedReplicas == self.spec.replicas
        failed: has(self.status.phase) && self.status.phase == 'Failed'
clusters:
  - {name: one, kubeconfig: kubeconfig.yaml, context: dev-eu, labels: {env: dev}}
