{{- define "streamguard.labels" -}}
app.kubernetes.io/name: streamguard
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "streamguard.scheduling" -}}
priorityClassName: {{ .Values.priorityClassName | quote }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
{{- end }}
