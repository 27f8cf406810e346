# Amazon EKS: the control plane, then each managed node group. Put eks.sh beside the fleet file.
# Labels: distribution=eks, region, and profile (a profile of the AWS CLI). The cluster has the same name in EKS.
# Credentials: that profile, with eks:DescribeCluster, UpdateClusterVersion, DescribeUpdate, ListNodegroups,
#   DescribeNodegroup and UpdateNodegroupVersion.
# Limits: give a minor version, one above the cluster's. Add-ons, Fargate, Karpenter and self-managed nodes are not
#   upgraded; with such nodes, set `verify: controlPlane`. Node groups on an older version are first upgraded to the
#   control plane's version. If a group cannot be upgraded (a custom AMI, Amazon Linux 2 past 1.32, or not ACTIVE), the
#   script fails before it changes anything. No rollback.
# Tested with the real AWS CLI against a stand-in for EKS. Not run against a live cluster.
rollouts:
  - name: eks
    version: "1.33"
    selector: distribution=eks
    paused: true
    driver:
      command:
        upgrade: [./eks.sh, "{{ cluster.name }}", "{{ cluster.labels.region }}", "{{ cluster.labels.profile }}", "{{ to }}"]
        timeout: 3h
