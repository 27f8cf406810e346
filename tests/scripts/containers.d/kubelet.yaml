apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
# Nothing here calls the kubelet.
enableServer: false
healthzPort: 0
resolvConf: ""
# The rest keeps it from managing the machine, or from minding its state.
volumePluginDir: /var/lib/kubelet/volume-plugins
protectKernelDefaults: true
cgroupDriver: cgroupfs
cgroupsPerQOS: false
enforceNodeAllocatable: []
makeIPTablesUtilChains: false
failSwapOn: false
localStorageCapacityIsolation: false
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: "0%"}
featureGates: {KubeletInUserNamespace: true}
