# The permissions of the `openshift` driver. Bind them to the kubeconfig's user, and omit optional features that you do not use.
# For `alerts` with no url, also bind OpenShift's ClusterRole cluster-monitoring-view.
# For `silences`, also bind its Role monitoring-alertmanager-edit in openshift-monitoring.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: fleetup-openshift
rules:
  - {apiGroups: [config.openshift.io], resources: [clusterversions], verbs: [list, watch, patch]}
  - {apiGroups: [config.openshift.io], resources: [clusteroperators], verbs: [list, watch]}
  - {apiGroups: [config.openshift.io], resources: [infrastructures], verbs: [get]}
  - {apiGroups: [machineconfiguration.openshift.io], resources: [machineconfigpools, machineconfigs], verbs: [list, watch]}
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [fleetup-clusterversion-version], verbs: [get, update, delete]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [admin-gates, admin-acks], verbs: [get, list, watch]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list]}
  - {nonResourceURLs: [/metrics], verbs: [get]}
  - {apiGroups: [""], resources: [namespaces], resourceNames: [kube-system], verbs: [get]}
  # Optional: without these, preflight does not find overlapping budgets, or webhooks that would stop a drain.
  - {apiGroups: [admissionregistration.k8s.io], resources: [validatingwebhookconfigurations, mutatingwebhookconfigurations, validatingadmissionpolicies], verbs: [list]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  # acks
  - {apiGroups: [""], resources: [configmaps], resourceNames: [admin-acks], verbs: [patch]}
  # controlPlaneOnly
  - {apiGroups: [machineconfiguration.openshift.io], resources: [machineconfigpools], verbs: [patch]}
  # silences, and alerts with no url
  - {apiGroups: [route.openshift.io], resources: [routes], verbs: [get]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [default-ingress-cert], verbs: [get]}
  # capacityReservation
  - {apiGroups: [machine.openshift.io], resources: [machinesets], verbs: [list, watch, create, delete]}
  - {apiGroups: [machine.openshift.io], resources: [machines], verbs: [list, watch]}
  # forceDrainAfter
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, delete, patch]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
