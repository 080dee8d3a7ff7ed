{{/* The cloud and each edge, with the defaults filled in and all that follows from its address, as YAML. */}}
{{- define "tierfed.servers" -}}
{{- $all := dict "cloud" .Values.cloud -}}
{{- range $name, $edge := .Values.edges }}{{ $_ := set $all (print "edge-" $name) $edge }}{{ end -}}
{{- $servers := list -}}
{{- range $key, $own := $all -}}
{{- $s := mergeOverwrite (dict "enabled" true) (deepCopy $.Values.defaults) (deepCopy $own) -}}
{{- if $s.enabled -}}
  {{- $role := ternary "cloud" "edge" (eq $key "cloud") -}}
  {{- $where := ternary "cloud" (print "edges." (trimPrefix "edge-" $key)) (eq $key "cloud") -}}
  {{- $url := urlParse (required (print $where ".address is required: what devices dial.") $s.address) -}}
  {{- $_ := required (print $where ".keysSecret is required: a Secret with what `tierfed keys` printed.") $s.keysSecret -}}
  {{- $image := $own.image | default $.Values.defaults.image | default $.Values.cloud.image -}}
  {{- $_ = set $s "image" (required (print $where ".image is required: build one from the Dockerfile.") $image) -}}
  {{- $web := eq $url.scheme "web+https" -}}
  {{- if and (or $s.knative $s.ingress.enabled) (not $web) -}}
    {{- fail (print $where ": Knative and an Ingress end TLS, so the address must begin with web+https://.") -}}
  {{- end -}}
  {{- $name := print $.Release.Name "-" $key -}}
  {{- if gt (len $name) 63 }}{{ fail (print $name " is over 63 characters. Shorten the release's name.") }}{{ end -}}
  {{- $host := splitList ":" $url.host -}}
  {{- $labels := dict "app.kubernetes.io/name" "tierfed" "app.kubernetes.io/instance" $.Release.Name "app.kubernetes.io/component" $key -}}
  {{- $port := ternary 80 (index (append $host "443") 1 | int) $web -}}
  {{- $servers = append $servers (merge (dict "name" $name "role" $role "web" $web "host" (first $host) "port" $port "labels" $labels) $s) -}}
{{- end -}}
{{- end -}}
{{ toYaml $servers }}
{{- end -}}

{{- define "tierfed.metadata" -}}
name: {{ .name }}
labels: {{- toYaml .labels | nindent 2 }}
{{- end -}}

{{/* What a Deployment's pod and a Knative revision share. It ends inside the container's `env`. */}}
{{- define "tierfed.pod" -}}
automountServiceAccountToken: false
# Kubernetes would make TIERFED_ variables of the Services' names.
enableServiceLinks: false
{{- with .serviceAccountName }}
serviceAccountName: {{ quote . }}
{{- end }}
{{- with .imagePullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- with .nodeSelector }}
nodeSelector: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .tolerations }}
tolerations: {{- toYaml . | nindent 2 }}
{{- end }}
volumes:
  - name: keys
    secret:
      secretName: {{ quote .keysSecret }}
  - name: scratch
    emptyDir: {}
containers:
  - name: tierfed
    image: {{ quote .image }}
    resources: {{- toYaml .resources | nindent 6 }}
    securityContext:
      runAsNonRoot: true
      runAsUser: 10001
      runAsGroup: 10001
      readOnlyRootFilesystem: true
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}
      seccompProfile: {type: RuntimeDefault}
    volumeMounts:
      - {name: keys, mountPath: /keys, readOnly: true}
      - {name: scratch, mountPath: /tmp}
    envFrom:
      - secretRef:
          name: {{ quote .storesSecret }}
    env:
      - {name: TIERFED_KEYS_FILE, value: /keys/keys}
      {{- range $name, $value := .env }}
      - {name: {{ quote $name }}, value: {{ quote $value }}}
      {{- end }}
{{- end -}}
