#!/usr/bin/env bash
# Upgrades an EKS control plane and its managed node groups. A second run skips those that are already on the version.
set -euo pipefail

(($# == 4)) || { echo "usage: eks.sh CLUSTER REGION PROFILE MINOR" >&2; exit 2; }
cluster=$1 region=$2 profile=$3 to=${4#v}
[[ $to =~ ^[0-9]+\.[0-9]+$ ]] || { echo "EKS takes a minor such as 1.33, not $4" >&2; exit 2; }

eks() { AWS_PAGER='' aws eks "$@" --region "$region" --profile "$profile" --output text; }

# An update continues after the script that started it has ended, and EKS rejects a second update meanwhile.
settle() {
  local status
  while true; do
    status=$(eks "$@")
    [[ $status == UPDATING ]] || return 0
    sleep 30
  done
}

# A cluster is ACTIVE again after a failure too, so only the update's own status shows the result.
follow() {
  local status errors
  while true; do
    status=$(eks describe-update --name "$cluster" "$@" --query update.status)
    case $status in
      Successful) return 0 ;;
      InProgress) sleep 30 ;;
      *)
        errors=$(eks describe-update --name "$cluster" "$@" --query 'update.errors[].errorMessage')
        echo "the update ($*) is $status: $errors" >&2
        exit 1
        ;;
    esac
  done
}

upgrade_group() {
  local where=(--cluster-name "$cluster" --nodegroup-name "$1") version update
  settle describe-nodegroup "${where[@]}" --query nodegroup.status
  version=$(eks describe-nodegroup "${where[@]}" --query nodegroup.version)
  [[ $version != "$2" ]] || return 0
  echo "node group $1: $version to $2"
  update=$(eks update-nodegroup-version "${where[@]}" --kubernetes-version "$2" --query update.id)
  follow --update-id "$update" --nodegroup-name "$1"
}

refuse() {
  echo "nothing was changed, because node group $group could not follow to $to: $1" >&2
  exit 1
}

# This script cannot roll the control plane back, so it validates every node group before it upgrades the control plane.
groups=$(eks list-nodegroups --cluster-name "$cluster" --query nodegroups)
for group in $groups; do
  facts=$(eks describe-nodegroup --cluster-name "$cluster" --nodegroup-name "$group" \
    --query 'nodegroup.[version,amiType,status]')
  read -r version image status <<<"$facts"
  [[ $version != "$to" ]] || continue
  [[ $image != CUSTOM ]] || refuse "it has a custom AMI, and needs a new launch template"
  [[ $image != AL2_* ]] || ((${to#*.} <= 32)) || refuse "Amazon Linux 2 ends at 1.32; move it to AL2023"
  [[ $status == ACTIVE || $status == UPDATING ]] || refuse "it is $status"
done

settle describe-cluster --name "$cluster" --query cluster.status
current=$(eks describe-cluster --name "$cluster" --query cluster.version)
if [[ $current != "$to" ]]; then
  # EKS requires the node groups to be on the control plane's version before the control plane is upgraded.
  for group in $groups; do
    upgrade_group "$group" "$current"
  done
  echo "control plane: $current to $to"
  update=$(eks update-cluster-version --name "$cluster" --kubernetes-version "$to" --query update.id)
  follow --update-id "$update"
fi

for group in $groups; do
  upgrade_group "$group" "$to"
done
