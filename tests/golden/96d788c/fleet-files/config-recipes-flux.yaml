# A Flux HelmRelease whose chart is given in spec.chart, at an exact version.
# Checked against the API types of fluxcd/helm-controller, api/v2.
rollouts:
  - name: podinfo
    version: 6.7.1
    driver:
      resource:
        apiVersion: helm.toolkit.fluxcd.io/v2
        kind: HelmRelease
        namespace: apps
        name: podinfo
        field: spec.chart.spec.version
        # Not lastAttemptedRevision, which keeps the new version after Flux has rolled back.
        running: self.status.history.filter(h, h.status == 'deployed')[0].chartVersion
        ready: >-
          self.status.conditions.exists(c, c.type == 'Ready' && c.status == 'True')
          && !(has(self.spec.suspend) && self.spec.suspend)
        done: "!self.status.conditions.exists(c, c.type == 'Reconciling' && c.status == 'True')"
        # Flux has used up its own retries.
        failed: self.status.conditions.exists(c, c.type == 'Stalled' && c.status == 'True')
clusters:
  - {name: one, kubeconfig: kubeconfig.yaml, context: dev-eu, labels: {env: dev}}
