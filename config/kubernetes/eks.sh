#!/usr/bin/env bash
# Upgrades an EKS control plane and its managed node groups. A second run skips what has the version.
set -euo pipefail

(($# == 4)) || { echo "usage: eks.sh CLUSTER REGION PROFILE MINOR" >&2; exit 2; }
cluster=$1 region=$2 profile=$3 to=${4#v}
[[ $to =~ ^[0-9]+\.[0-9]+$ ]] || { echo "EKS takes a minor such as 1.33, not $4" >&2; exit 2; }

eks() { AWS_PAGER='' aws eks "$@" --region "$region" --profile "$profile" --output text; }

# An update outlives the run that began it, and EKS refuses a second one meanwhile.
settle() {
  local status
  while true; do
    status=$(eks "$@")
    [[ $status == UPDATING ]] || return 0
    sleep 30
  done
}

# A cluster is ACTIVE again after a failure too, so only the update tells how it went.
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

settle describe-cluster --name "$cluster" --query cluster.status
version=$(eks describe-cluster --name "$cluster" --query cluster.version)
if [[ $version != "$to" ]]; then
  echo "control plane: $version to $to"
  update=$(eks update-cluster-version --name "$cluster" --kubernetes-version "$to" --query update.id)
  follow --update-id "$update"
fi

groups=$(eks list-nodegroups --cluster-name "$cluster" --query nodegroups)
for group in $groups; do
  where=(--cluster-name "$cluster" --nodegroup-name "$group")
  settle describe-nodegroup "${where[@]}" --query nodegroup.status
  version=$(eks describe-nodegroup "${where[@]}" --query nodegroup.version)
  [[ $version != "$to" ]] || continue
  echo "node group $group: $version to $to"
  update=$(eks update-nodegroup-version "${where[@]}" --kubernetes-version "$to" --query update.id)
  follow --update-id "$update" --nodegroup-name "$group"
done
