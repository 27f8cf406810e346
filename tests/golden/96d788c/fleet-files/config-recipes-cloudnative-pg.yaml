# Every CloudNativePG Cluster with a label, in all namespaces. Each gives its image in spec.imageName.
# Checked against the API types of cloudnative-pg/cloudnative-pg, api/v1.
rollouts:
  - name: postgres
    version: "17.6"
    driver:
      resource:
        apiVersion: postgresql.cnpg.io/v1
        kind: Cluster
        namespace: "*"
        selector: upgrades=fleetup
        field: spec.imageName
        value: "ghcr.io/cloudnative-pg/postgresql:{{ to }}"
        # The status names the new image, and is healthy, before any pod has restarted. So the pods have to show it.
        podLabel: cnpg.io/cluster
        running: >-
          (pods.map(p, p.spec.containers[0]).filter(c, c.name == 'postgres' && c.image != self.spec.imageName).map(c, c.image)
          + [self.status.image])[0]
        ready: >-
          self.status.phase == 'Cluster in healthy state'
          && has(self.status.readyInstances) && self.status.readyInstances == self.spec.instances
        done: >-
          pods.filter(p, p.spec.containers[0].name == 'postgres' && p.spec.containers[0].image == self.spec.imageName).size()
          >= self.spec.instances
        # A bad image has no phase of its own, and ends at progressDeadline.
        failed: >-
          self.status.phase in ['Cluster is unrecoverable and needs manual intervention', 'Invalid cluster definition']
clusters:
  - {name: one, kubeconfig: kubeconfig.yaml, context: dev-eu, labels: {env: dev}}
