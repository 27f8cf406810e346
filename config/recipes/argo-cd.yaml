# An Argo CD Application with one source, a Helm chart from a chart repository, and automated sync.
# Checked against the API types of argoproj/argo-cd, pkg/apis/application/v1alpha1.
rollouts:
  - name: shop
    version: 2.4.0
    driver:
      resource:
        apiVersion: argoproj.io/v1alpha1
        kind: Application
        namespace: argocd
        name: shop
        # If one Argo CD deploys to many clusters, list its cluster in the fleet, leave that cluster out with the
        # rollout's selector, and write these in place of `name`. Waves, windows and checks then apply to each cluster.
        #   management: hub
        #   name: "shop-{{ cluster.name }}"
        # An ApplicationSet undoes the write, unless its ignoreApplicationDifferences lists the field and its
        # preservedFields lists the annotations fleetup.io/upgrade and fleetup.io/failed.
        field: spec.source.targetRevision
        # An Application has no observedGeneration.
        observed: self.status.sync.comparedTo.source.targetRevision == self.spec.source.targetRevision
        # sync.revision is the revision that Argo CD compared. That revision runs only once the Application is synced.
        running: >-
          self.status.sync.status == 'Synced' ? self.status.sync.revision
          : self.status.history[size(self.status.history) - 1].revision
        ready: self.status.sync.status == 'Synced' && self.status.health.status == 'Healthy'
        # Until Argo CD compares again after the sync, the health status describes the old version.
        done: >-
          !has(self.operation)
          && (!has(self.status.operationState) || (
          !(self.status.operationState.phase in ['Running', 'Terminating'])
          && self.status.reconciledAt >= self.status.operationState.finishedAt))
        failed: >-
          !has(self.operation) && has(self.status.operationState)
          && self.status.operationState.phase in ['Failed', 'Error']
          && has(self.status.operationState.operation.sync.revision)
          && self.status.operationState.operation.sync.revision == to
        # Automated sync never returns to a revision that has failed, so a retry asks for a sync.
        # Add `prune: true` and `syncOptions` here if the Application's syncPolicy has them.
        onRetry:
          patch:
            operation:
              initiatedBy: {username: fleetup}
              sync: {revision: "{{ to }}"}
