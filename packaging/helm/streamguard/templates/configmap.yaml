apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "streamguard.labels" . | nindent 4 }}
data:
  {{- range $name, $text := .Values.files }}
  {{ $name | quote }}: {{ $text | quote }}
  {{- end }}
  policy.toml: |
    mode = {{ .Values.mode | quote }}
    when_down = {{ .Values.whenDown | quote }}
    metrics.listen = "0.0.0.0:{{ int .Values.metricsPort }}"
    {{- .Values.policy | nindent 4 }}
    {{- if and .Values.sidecar.enabled (not (regexMatch "(?m)^\\s*\\[verdict\\]" .Values.policy)) }}
    [verdict]
    socket = "/run/gpu-verdict/verdict.sock"
    {{- end }}
