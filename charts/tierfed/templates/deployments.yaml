{{- range include "tierfed.servers" . | fromYamlArray }}
{{- if not .knative }}
{{- $scheme := ternary "HTTP" "HTTPS" .web }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "tierfed.metadata" . | nindent 2 }}
spec:
  replicas: {{ .replicas }}
  selector:
    matchLabels: {{- toYaml .labels | nindent 6 }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {{- toYaml .labels | nindent 8 }}
      {{- with .podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      terminationGracePeriodSeconds: 10
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- toYaml .labels | nindent 14 }}
      {{- include "tierfed.pod" . | nindent 6 }}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          command: [tierfed, {{ .role }}]
          args:
            - --host=$(POD_IP)
            - --port=8443
            - {{ print "--address=" .address | quote }}
            {{- with .position }}
            - {{ print "--position=" . | quote }}
            {{- end }}
          ports:
            - {name: tierfed, containerPort: 8443}
          startupProbe:
            httpGet: {path: /healthz, port: tierfed, scheme: {{ $scheme }}}
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /readyz, port: tierfed, scheme: {{ $scheme }}}
            periodSeconds: 10
            timeoutSeconds: 5
          # It asks nothing of the stores, so their outage restarts no pod.
          livenessProbe:
            httpGet: {path: /healthz, port: tierfed, scheme: {{ $scheme }}}
            periodSeconds: 20
            timeoutSeconds: 15
---
apiVersion: v1
kind: Service
metadata: {{- include "tierfed.metadata" . | nindent 2 }}
  {{- with .service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .service.type | default (ternary "ClusterIP" "LoadBalancer" .web) }}
  selector: {{- toYaml .labels | nindent 4 }}
  ports:
    - {name: {{ ternary "http" "tls" .web }}, port: {{ .port }}, targetPort: tierfed}
{{- if gt (int .replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "tierfed.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- toYaml .labels | nindent 6 }}
{{- end }}
{{- if .ingress.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {{- include "tierfed.metadata" . | nindent 2 }}
  {{- with .ingress.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with .ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  tls:
    - hosts: [{{ quote .host }}]
      {{- with .ingress.tlsSecret }}
      secretName: {{ quote . }}
      {{- end }}
  rules:
    - host: {{ quote .host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ .name }}, port: {name: http}}
{{- end }}
{{- end }}
{{- end }}
