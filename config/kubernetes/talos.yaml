# Talos Linux: one command upgrades the control plane and every kubelet. It can be repeated after a failure.
# Labels: distribution=talos, and control-plane (the IPv4 address or host name of one control plane node).
# Credentials: a talosconfig (TALOSCONFIG, or ~/.talos/config) with an os:admin context named after each cluster.
# Limits: give a full version, at most one minor up, that both talosctl and the nodes' Talos support. Talos itself is not
#   upgraded. Nodes are not drained. No rollback.
# Tested with a stand-in for talosctl. Not run against a live cluster.
rollouts:
  - name: talos
    version: 1.33.4
    selector: distribution=talos
    paused: true
    driver:
      command:
        # No --from: talosctl finds the lowest version itself, which is still correct on a retry.
        upgrade:
          - talosctl
          - upgrade-k8s
          - "--context={{ cluster.name }}"
          - "--nodes={{ cluster.labels.control-plane }}"
          - "--to={{ to }}"
        timeout: 3h
