# Required. An image built from the project's Dockerfile, such as registry.example.com/spend-watchdog:0.2.0.
image: ""
imagePullSecrets: []

# Required. The watchdog's config file. The chart sets state_dir and metrics, and hostname unless you do.
# The watchdog gets a Role in the namespace of each kubernetes target here, and no other rights.
config: {}

# The name of a Secret of yours. Each of its keys is a ${NAME} that the config may use.
secret: ""

# Ports that sources listen on, by name, such as {gateway: 4141}. The Service has these, and metrics.
ports: {}

storage:
  size: 1Gi
  className: ""  # Default: the cluster's. SQLite needs a block device, not NFS.

resources:
  requests: {cpu: 50m, memory: 128Mi}
  limits: {memory: 512Mi}

serviceAccountAnnotations: {}  # Such as the one that gives it an AWS role.
priorityClassName: ""  # A high one keeps a runaway's pods from pushing it off its node.
nodeSelector: {}
tolerations: []
