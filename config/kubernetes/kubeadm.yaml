# kubeadm on Debian or Ubuntu: the control plane, then one node at a time. Put kubeadm.sh beside the fleet file.
# Labels: distribution=kubeadm, and ssh-user.
# Credentials: an ssh key with no passphrase (or an agent), known host keys, and sudo with no password on every node.
#   kubectl gets the cluster's kubeconfig, which must also allow it to drain and uncordon nodes.
# Limits: give a full version, at most one minor up. ssh must reach each node by its name, and the packages must come from
#   pkgs.k8s.io through /etc/apt/sources.list.d/kubernetes.list. Draining deletes emptyDir data. Every node ends
#   uncordoned, even one that was cordoned before. The CNI is not upgraded. No rollback: back up etcd first.
# Tested with the real kubectl, and a stand-in for ssh and the nodes. Not run against a live cluster.
rollouts:
  - name: kubeadm
    version: 1.33.4
    selector: distribution=kubeadm
    paused: true
    driver:
      command:
        upgrade: [./kubeadm.sh, "{{ cluster.labels.ssh-user }}", "{{ to }}"]
        timeout: 3h
