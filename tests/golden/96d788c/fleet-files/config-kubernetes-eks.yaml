# Amazon EKS: the control plane, then each managed node group. Put eks.sh beside the fleet file.
# Labels: distribution=eks, region, and profile (a profile of the AWS CLI). The cluster has the same name in EKS.
# Credentials: that profile, with eks:DescribeCluster, UpdateClusterVersion, DescribeUpdate, ListNodegroups,
#   DescribeNodegroup and UpdateNodegroupVersion.
# Limits: give a minor, one above the cluster's. Add-ons, Fargate, Karpenter and self-managed nodes are not moved; with
#   such nodes, set `verify: controlPlane`. A group with a custom AMI fails. Node groups cannot go back.
# Checked against the AWS CLI's reference. Not run against a live cluster.
rollouts:
  - name: eks
    version: "1.33"
    selector: distribution=eks
    paused: true
    driver:
      command:
        upgrade: [./eks.sh, "{{ cluster.name }}", "{{ cluster.labels.region }}", "{{ cluster.labels.profile }}", "{{ to }}"]
        timeout: 3h
clusters:
  - {name: one, kubeconfig: kubeconfig.yaml, context: dev-eu, labels: {env: dev, region: x, profile: x, distribution: eks}}
