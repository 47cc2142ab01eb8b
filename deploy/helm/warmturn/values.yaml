# cuda asks for one nvidia.com/gpu for each replica.
profile: cuda
replicaCount: 2
fullnameOverride: ""
clusterDomain: cluster.local

image:
  # Build it from deploy/Dockerfile, and push it to a registry of yours.
  repository: warmturn
  # Default: the chart's appVersion and the profile, as in 0.1.0-cuda.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# A Hub id, or a folder under /models. It may start with NAME=.
model: HuggingFaceTB/SmolLM2-360M-Instruct
# A branch, tag or commit on the Hub. Give a commit, so that all replicas run the same weights whenever they start.
revision: ""
# Which of the model's GGUF files to run, and a LoRA adapter to merge.
ggufFile: ""
adapter: ""
# More models, and adapters that requests choose among: each name has a Hub id, or a folder under /models.
models: {}
adapters: {}
# A folder of adapters under /models, which may change while the server runs.
adapterDir: ""
# For speculation: a small model of the same vocabulary, an EAGLE-3 head or a Gemma 4 assistant.
draftModel: ""
# For a gated model: the token, or a Secret that has it as `token`.
huggingFace:
  token: ""
  existingSecret: ""

server:
  # Empty is every address.
  host: ""
  ports:
    grpc: 50051
    health: 50052
    metrics: 9090
  # Empty leaves each to the server.
  precision: ""
  # A size, or a share of the free memory such as 80%.
  kvMemory: ""
  kvHostMemory: ""
  # Keep it under persistence.caches.size.
  kvDisk: 8Gi
  defaultTtl: ""
  # The pod's grace period is the sum of these three.
  preStopSeconds: 5
  drainSeconds: 60
  saveSeconds: 30
  # For the download, the compile and the load.
  startupSeconds: 1800
  # A pod is not ready for this long, and a rolling update then waits as long again, so that DNS and the proxies have
  # it before the next one goes.
  minReadySeconds: 35
  extraArgs: []
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []

# Merged over the profile's: 2 cores and 4Gi for cpu; 2 cores, 16Gi and a GPU for cuda.
# A request with no limit of its own is also the limit.
resources: {}
runtimeClassName: ""
# For a cloud's workload identity, instead of sharedCache.existingSecret.
serviceAccountName: ""
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
podAnnotations: {}
podLabels: {}
# For every pod of the chart. Set the ids to null where the platform assigns them.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]

# Each replica has its own volumes. Kubernetes does not let an upgrade change them.
persistence:
  storageClass: ""
  # Downloads and compiled models. Disabled, each start fetches them again.
  models:
    enabled: true
    size: 20Gi
    # A ReadWriteMany claim, for all replicas to share.
    existingClaim: ""
  # Saved KV caches. Disabled, sessions resume cold after a pod is replaced.
  caches:
    enabled: true
    size: 10Gi
  # Only for the embedded store.
  sessions:
    size: 10Gi

# Caches that all replicas read and write, so that a session is warm on any. Set `url` or `existingClaim`.
sharedCache:
  # s3://BUCKET/PREFIX, gs://… or az://…. No other installation may use the prefix.
  url: ""
  # A Secret whose keys become variables, such as AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL.
  existingSecret: ""
  # A ReadWriteMany claim.
  existingClaim: ""
  size: 100Gi

store:
  # bundled: one Valkey pod. external: your PostgreSQL or Valkey, at `url`. embedded: SQLite, for a single replica.
  type: bundled
  # Without the password.
  url: ""
  # A Secret with the key `password`. For the bundled store, the chart makes one if this is empty.
  existingSecret: ""
  bundled:
    image: valkey/valkey:8.1-alpine
    size: 10Gi
    # Past it, changes are refused. Keep it to half the memory limit, for the rewrites of its file.
    maxMemory: 1gb
    resources:
      requests: {cpu: 100m, memory: 2Gi}
      limits: {memory: 2Gi}

auth:
  # A Secret with the key `keys.toml`. If this is empty, the chart makes one key, for the tenant `default`.
  existingSecret: ""
  # Off, anyone who can connect can read and change every session.
  apiKeys: true

tls:
  enabled: false
  # A Secret with tls.crt, tls.key and ca.crt, as cert-manager writes it.
  existingSecret: ""
  # Clients need a certificate from ca.crt. The proxy presents tls.crt, which must then allow client use too.
  mutual: false
  # The name that proxies expect in the certificate. Default: the Service's, NAME.NAMESPACE.svc.
  serverName: ""

# What clients connect to: HAProxy, or without it the replicas.
service:
  type: ClusterIP
  port: 50051
  annotations: {}

# OpenAI's API, on a second port of the same Service, with the same keys and TLS.
http:
  enabled: false
  port: 8000
  # Web pages that may call it, such as https://chat.example.
  origins: []
  # Empty is the server's 30 days.
  responseTtl: ""

haproxy:
  enabled: true
  image: haproxy:3.2-alpine
  replicaCount: 2
  # The replicas that it looks for, if that is more than replicaCount or autoscaling.maxReplicas.
  maxServers: 16
  # How long a connection may be silent. A turn sends nothing while it is queued.
  idleTimeout: 1h
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 512Mi}

# A GRPCRoute, and with http an HTTPRoute, for a Gateway of yours.
gateway:
  enabled: false
  parentRefs: []
  hostnames: []
  # Of the HTTPRoute. A Gateway may refuse routes of both kinds for one name.
  httpHostnames: []
  # Adds Envoy Gateway's policy for the hash and the timeouts.
  envoy: true
  # With TLS: a ConfigMap that has the authority as ca.crt.
  caConfigMap: ""

# A DestinationRule and a VirtualService.
istio:
  enabled: false
  # To be reached through these as well as from the mesh.
  gateways: []
  hosts: []

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  # Default: CPU use for cpu; for cuda, warmturn_requests_running, which needs a metrics adapter.
  metrics: []

serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}

# A ConfigMap for Grafana's dashboard sidecar.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"

tracing:
  # An OTLP receiver for gRPC, such as http://collector:4317.
  endpoint: ""

networkPolicy:
  enabled: true
  # Peers that may call the service, and that may scrape metrics. Empty is anyone.
  clients: []
  scrapers: []
