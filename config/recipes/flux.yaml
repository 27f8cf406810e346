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
        # A HelmRelease stays failed until its failure counts are reset, as `flux reconcile helmrelease --reset` does.
        onRetry:
          annotations: [reconcile.fluxcd.io/requestedAt, reconcile.fluxcd.io/resetAt]
        observed: >-
          !has(self.metadata.annotations) || !('reconcile.fluxcd.io/resetAt' in self.metadata.annotations)
          || (has(self.status.lastHandledResetAt)
          && self.status.lastHandledResetAt == self.metadata.annotations['reconcile.fluxcd.io/resetAt'])
    # A HelmRelease stays Ready when its pods crash later, so only this check can fail a soak.
    checks:
      - workloads:
          # The release's targetNamespace, if it has one.
          namespace: apps
          selector: helm.toolkit.fluxcd.io/name=podinfo
