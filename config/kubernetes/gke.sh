#!/usr/bin/env bash
# Upgrades a GKE control plane and its node pools. A second run skips a control plane that has the version.
set -euo pipefail

(($# == 4)) || { echo "usage: gke.sh CLUSTER PROJECT LOCATION VERSION" >&2; exit 2; }
cluster=$1 project=$2 location=$3 to=${4#v}

gke() { gcloud container "$@" --project "$project" --location "$location" --quiet; }

# gcloud would stop waiting after an hour, while GKE continues. The rollout's `timeout` is the limit instead.
upgrade() { gke clusters upgrade "$cluster" --timeout 604800 "$@"; }

version=$(gke clusters describe "$cluster" --format 'value(currentMasterVersion)')
case $version in
  "$to" | "$to".* | "$to"-*) ;;
  *) upgrade --master --cluster-version "$to" ;;
esac

# No pool is skipped, since its version does not prove that all of its nodes are upgraded.
pools=$(gke node-pools list --cluster "$cluster" --format 'value(name)')
for pool in $pools; do
  # Without a version, the pool gets the control plane's version. A minor version alone could select a newer patch.
  upgrade --node-pool "$pool"
done
