{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "streamguard.labels" . | nindent 4 }}
    {{- with .Values.podMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  # The shipped alerts look for a job of this name.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- include "streamguard.labels" . | nindent 6 }}
      app.kubernetes.io/component: daemon
  podMetricsEndpoints:
    # The pod declares no port, so the address is put together here.
    - relabelings:
        - sourceLabels: [__meta_kubernetes_pod_ip]
          targetLabel: __address__
          replacement: "${1}:{{ int .Values.metricsPort }}"
{{- end }}
