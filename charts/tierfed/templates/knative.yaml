{{- range include "tierfed.servers" . | fromYamlArray }}
{{- if .knative }}
---
apiVersion: serving.knative.dev/v1
kind: Service
metadata: {{- include "tierfed.metadata" . | nindent 2 }}
spec:
  template:
    metadata:
      labels: {{- toYaml .labels | nindent 8 }}
      {{- $scale := dict "autoscaling.knative.dev/min-scale" "0" "autoscaling.knative.dev/max-scale" (max 1 .replicas | toString) }}
      annotations: {{- mergeOverwrite $scale .podAnnotations | toYaml | nindent 8 }}
    spec:
      timeoutSeconds: 300
      {{- include "tierfed.pod" . | nindent 6 }}
            - {name: TIERFED_ADDRESS, value: {{ quote .address }}}
            {{- with .position }}
            - {name: TIERFED_POSITION, value: {{ quote . }}}
            {{- end }}
          command: [python, -m, tierfed.function]
          ports:
            - containerPort: 8080
{{- end }}
{{- end }}
