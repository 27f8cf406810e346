#!/usr/bin/env bash
# Upgrades the kubeadm cluster of KUBECONFIG over ssh. A second run repeats the control plane and skips finished nodes.
set -euo pipefail

(($# == 2)) || { echo "usage: kubeadm.sh SSH_USER VERSION" >&2; exit 2; }
user=$1 to=${2#v}
[[ $to =~ ^[0-9]+\.[0-9]+\.[0-9]+$ ]] || { echo "kubeadm takes a full version such as 1.33.4, not $2" >&2; exit 2; }

on() { ssh -n -o BatchMode=yes -o ConnectTimeout=30 -o ServerAliveInterval=30 -l "$user" "$1" "sudo -n $2"; }
nodes() { kubectl get nodes --selector "$1" --output 'jsonpath={.items[*].metadata.name}'; }
field() { kubectl get node "$1" --output "jsonpath=$2"; }

package() {
  # Each minor version has its own package repository.
  on "$1" "sed -i -E 's,/v[0-9]+[.][0-9]+/deb,/v${to%.*}/deb,' /etc/apt/sources.list.d/kubernetes.list"
  on "$1" "apt-get update"
  on "$1" "env DEBIAN_FRONTEND=noninteractive apt-get install -y --allow-change-held-packages \
    -o Dpkg::Options::=--force-confold '$2=$to-*'"
  on "$1" "apt-mark hold $2"
}

# Polls, because a single API server may be down while its kubelet restarts.
await() {
  local ready='{.status.nodeInfo.kubeletVersion} {.status.conditions[?(@.type=="Ready")].status}'
  for _ in {1..60}; do
    sleep 10
    [[ $(field "$1" "$ready") != "v$to True" ]] || return 0
  done
  echo "$1 is not ready at v$to after 10 minutes, and stays cordoned" >&2
  exit 1
}

role='node-role.kubernetes.io/control-plane'
planes=$(nodes "$role")
workers=$(nodes "!$role")
[[ $planes ]] || { echo "no node has the label $role" >&2; exit 1; }

# All API servers are upgraded first, because no kubelet may be newer than any API server.
step="apply -y v$to"
for node in $planes; do
  package "$node" kubeadm
  on "$node" "kubeadm upgrade $step"
  step=node
done

for node in $planes $workers; do
  # A node that has the version and is still cordoned was interrupted.
  state=$(field "$node" '{.status.nodeInfo.kubeletVersion}{.spec.unschedulable}')
  [[ $state != "v$to" ]] || continue
  if [[ " $workers " == *" $node "* ]]; then
    package "$node" kubeadm
    on "$node" "kubeadm upgrade node"
  fi
  kubectl drain "$node" --ignore-daemonsets --delete-emptydir-data --timeout 20m
  package "$node" kubelet
  package "$node" kubectl
  on "$node" "systemctl daemon-reload"
  on "$node" "systemctl restart kubelet"
  await "$node"
  kubectl uncordon "$node"
done
