# The permissions that the `statefulSet` driver needs in its target's namespace. Bind this Role to the kubeconfig's user.
# `fleetup rbac` adds a ClusterRole to read the namespace kube-system, whose UID identifies the cluster.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: fleetup
  namespace: pravega-prod
rules:
  - {apiGroups: [apps], resources: [statefulsets], verbs: [list, watch, patch]}
  # Only a rollback or a repair deletes pods, and only unready pods.
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, delete]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update, delete]}
  # Optional: without this rule, fleetup records no Kubernetes Events.
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}
  # Optional: without this rule, fleetup cannot report pods that an admission webhook rejects.
  - {apiGroups: [""], resources: [events], verbs: [list]}
