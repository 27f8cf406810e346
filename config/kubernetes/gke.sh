#!/usr/bin/env bash
# Upgrades a GKE control plane and its node pools. A second run skips a control plane that has the version.
set -euo pipefail

(($# == 4)) || { echo "usage: gke.sh CLUSTER PROJECT LOCATION VERSION" >&2; exit 2; }
cluster=$1 project=$2 location=$3 to=${4#v}

gke() { gcloud container "$@" --project "$project" --location "$location" --quiet; }

# gcloud would give up after an hour, while GKE goes on. The rollout's `timeout` is the limit instead.
upgrade() { gke clusters upgrade "$cluster" --timeout 604800 "$@"; }

version=$(gke clusters describe "$cluster" --format 'value(currentMasterVersion)')
case $version in
  "$to" | "$to".* | "$to"-*) ;;
  *) upgrade --master --cluster-version "$to" ;;
esac

# No pool is skipped, since its version does not prove that all of its nodes have moved.
pools=$(gke node-pools list --cluster "$cluster" --format 'value(name)')
for pool in $pools; do
  # With no version it takes the control plane's, whereas a minor could mean a newer patch.
  upgrade --node-pool "$pool"
done
