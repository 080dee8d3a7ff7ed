# kube-scheduler --config scheduler.yaml, with `tierfed place serve` beside it.
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
clientConnection:
  kubeconfig: /etc/kubernetes/scheduler.conf
extenders:
  - urlPrefix: http://127.0.0.1:8470
    prioritizeVerb: prioritize
    # One point then outweighs all of the scheduler's own scores. With 5, preferred affinities have a say too.
    weight: 200
    # If the extender is down or slow, scheduling goes on without it.
    ignorable: true
    httpTimeout: 2s
    # Calls then hold only the nodes' names. This needs the extender to watch the API server.
    nodeCacheCapable: true
