# What the driver `statefulSet` needs in its target's namespace. Bind it to the kubeconfig's user.
# `fleetup rbac` adds a ClusterRole to read the namespace kube-system, by whose UID a cluster is known.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: fleetup
  namespace: pravega-prod
rules:
  - {apiGroups: [apps], resources: [statefulsets], verbs: [list, watch, patch]}
  # Only a rollback or a repair deletes, and only pods that are not ready.
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, delete]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update, delete]}
  # Optional: without it there are no Kubernetes Events.
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}
  # Optional: without it, pods that admission refuses are not named.
  - {apiGroups: [""], resources: [events], verbs: [list]}
