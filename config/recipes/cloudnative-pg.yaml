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
        # Write the whole tag that your clusters have: a bare 17.6 is an older Debian, whose glibc sorts text differently.
        # A cluster with another image or variant waits as Invalid.
        value: "ghcr.io/cloudnative-pg/postgresql:{{ to }}-standard-trixie"
        # The status names the new image, and is healthy, before any pod has restarted. So the version is read from the pods.
        podLabel: cnpg.io/cluster
        running: >-
          (pods.filter(p, p.spec.containers.exists(c, c.name == 'postgres' && c.image != self.spec.imageName))
          .map(p, p.spec.containers.filter(c, c.name == 'postgres')[0].image) + [self.status.image])[0]
        ready: >-
          self.status.phase == 'Cluster in healthy state'
          && has(self.status.readyInstances) && self.status.readyInstances == self.spec.instances
        done: >-
          pods.filter(p, p.spec.containers.exists(c, c.name == 'postgres' && c.image == self.spec.imageName)).size()
          >= self.spec.instances
        # No phase indicates a bad image, so such an upgrade fails at progressDeadline.
        failed: >-
          self.status.phase in ['Cluster is unrecoverable and needs manual intervention', 'Invalid cluster definition']
