{{- if .Values.sidecar.enabled }}
# It is not in the daemon's pod, whose rolling update would then need a second GPU.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: "{{ .Release.Name }}-verdict"
  labels: {{- include "streamguard.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "streamguard.labels" . | nindent 6 }}
      app.kubernetes.io/component: sidecar
  template:
    metadata:
      labels: {{- include "streamguard.labels" . | nindent 8 }}
        app.kubernetes.io/component: sidecar
    spec:
      {{- include "streamguard.scheduling" . | nindent 6 }}
      automountServiceAccountToken: false
      {{- with .Values.sidecar.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      containers:
        - name: gpu-verdict
          image: "{{ .Values.sidecar.image.repository }}:{{ .Values.sidecar.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: {{ concat (list "serve" "--socket=/run/gpu-verdict/verdict.sock") .Values.sidecar.args | toJson }}
          env: {{ append .Values.sidecar.env (dict "name" "XDG_CACHE_HOME" "value" "/var/cache/gpu-verdict") | toJson }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          resources:
            {{- toYaml .Values.sidecar.resources | nindent 12 }}
          volumeMounts:
            - {name: socket, mountPath: /run/gpu-verdict}
            - {name: models, mountPath: /var/cache/gpu-verdict}
      volumes:
        - name: socket
          hostPath: {path: /run/gpu-verdict, type: DirectoryOrCreate}
        - name: models
          hostPath: {path: /var/cache/gpu-verdict, type: DirectoryOrCreate}
{{- end }}
