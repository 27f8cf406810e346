# Azure AKS: one command upgrades the control plane and every node pool. Repeating it resumes a failed upgrade.
# Labels: distribution=aks, subscription (its ID), and resource-group. The cluster has the same name in AKS.
# Credentials: an `az login` of the daemon's user, with the role Azure Kubernetes Service Contributor Role.
# Limits: one minor at a time, to a version that `az aks get-upgrades` lists. Surge nodes need spare quota. If only the
#   control plane was upgraded, and without failure, az may do nothing: use `az aks nodepool upgrade`. No rollback.
# Tested with a stand-in for az. Not run against a live cluster.
rollouts:
  - name: aks
    version: "1.33"
    selector: distribution=aks
    paused: true
    driver:
      command:
        upgrade:
          - az
          - aks
          - upgrade
          - "--subscription={{ cluster.labels.subscription }}"
          - "--resource-group={{ cluster.labels.resource-group }}"
          - "--name={{ cluster.name }}"
          - "--kubernetes-version={{ to }}"
          - --yes
        timeout: 3h
