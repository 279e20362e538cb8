# Push the image that `cargo xtask package` builds to a registry of yours, and name it here.
image:
  repository: streamguard
  tag: ""   # the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

# "monitor" changes nothing, and records what "enforce" would do.
mode: enforce
# "refuse" keeps the ports shut while a node's daemon is down; "pass" leaves them unguarded.
whenDown: refuse
# Gives each node a systemd unit that shuts the ports at boot, before any pod starts.
shutAtBoot: true

# The rest of policy.toml. A change is reloaded, and restarts no pod.
policy: |
  [[protect]]
  port = 8000
  pods = { labels = { app = "vllm" } }
# Further files beside the policy, such as lists and flows, by name.
files: {}
# A Secret whose keys appear beside the policy too, for TLS keys and canaries.
secretName: ""

# The metrics are served on the node's address.
metricsPort: 9464
podMonitor:
  enabled: false
  labels: {}

# After a rolling update, the old pod has this long to finish its streams.
drainSeconds: 3600
probes: {periodSeconds: 10, timeoutSeconds: 15}
resources:
  requests: {cpu: 100m, memory: 128Mi}
priorityClassName: system-node-critical
nodeSelector:
  kubernetes.io/os: linux
# A node without the daemon guards nothing.
tolerations:
  - operator: Exists

# The guard model, as a DaemonSet of its own. Each node that serves guarded pods needs it.
sidecar:
  enabled: false
  image:
    repository: gpu-verdict
    tag: ""
  # Options of `gpu-verdict serve`, and its environment, such as HF_TOKEN.
  args: []
  env: []
  runtimeClassName: ""
  resources:
    limits:
      nvidia.com/gpu: 1
