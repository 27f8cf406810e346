apiVersion: v2
name: fleetup
description: Upgrades fleets of Kubernetes clusters, and the workloads on them, safely and unattended
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
keywords: [kubernetes, upgrade, fleet, rollout]
annotations:
  artifacthub.io/license: Apache-2.0
