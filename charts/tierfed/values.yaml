# The chart holds no secret. It names Secrets that you make: see docs/kubernetes.md.

cloud:
  enabled: true
  # The address given to `tierfed init`. https://HOST:PORT keeps TLS in the pods, behind a Service that
  # passes TCP through. web+https://HOST lets an Ingress or Knative end it.
  address: ""
  # A Secret whose entry `keys` is what `tierfed keys` printed.
  keysSecret: ""
  # The Dockerfile's target `full`.
  image: ""

# Each edge takes `address`, `keysSecret`, perhaps `position`, and anything under `defaults`.
edges: {}
#  north:
#    address: https://north.example.org:8444
#    keysSecret: north-keys
#    position: "59.9,10.7"

# For the cloud and every edge, unless it says otherwise.
defaults:
  # The Dockerfile's target `lite` serves an edge that only sums. By default, the cloud's image.
  image: ""
  imagePullSecrets: []
  # A Secret with TIERFED_DATABASE, TIERFED_BLOBS and any AWS_ variables.
  storesSecret: tierfed-stores
  serviceAccountName: ""
  replicas: 2
  # A Knative Service in place of a Deployment. It scales from 0 to `replicas`, and needs a web+https address.
  knative: false
  service:
    # By default LoadBalancer, or ClusterIP for a web+https address.
    type: ""
    annotations: {}
  # Only for a web+https address.
  ingress:
    enabled: false
    className: ""
    tlsSecret: ""
    annotations: {}
  resources:
    requests: {cpu: 250m, memory: 256Mi}
  env:
    TIERFED_LOG_FORMAT: json
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
