# Google GKE Standard: the control plane, then each node pool. Put gke.sh beside the fleet file.
# Labels: distribution=gke, project, and location (a region or a zone). The cluster has the same name in GKE.
# Credentials: gcloud's active account, with roles/container.clusterAdmin in the project.
# Limits: one minor at a time, to a version that the cluster's release channel offers. Not for Autopilot. GKE also
#   upgrades by itself, outside the waves, unless a maintenance exclusion applies. Give large pools a longer `timeout`.
#   No rollback.
# Tested with a stand-in for gcloud. Not run against a live cluster.
rollouts:
  - name: gke
    version: "1.33"
    selector: distribution=gke
    paused: true
    driver:
      command:
        upgrade: [./gke.sh, "{{ cluster.name }}", "{{ cluster.labels.project }}", "{{ cluster.labels.location }}", "{{ to }}"]
        timeout: 3h
