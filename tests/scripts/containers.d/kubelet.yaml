apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
# Nothing here calls the kubelet.
enableServer: false
healthzPort: 0
resolvConf: ""
# The other settings keep the kubelet from managing the machine, and from reacting to the machine's state.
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
