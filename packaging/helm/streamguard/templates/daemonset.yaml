apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "streamguard.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "streamguard.labels" . | nindent 6 }}
      app.kubernetes.io/component: daemon
  # The new pod starts beside the old one, and takes its listeners over.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 25%, maxUnavailable: 0}
  template:
    metadata:
      labels: {{- include "streamguard.labels" . | nindent 8 }}
        app.kubernetes.io/component: daemon
      annotations:
        # A reload cannot change the port, so a new one must bring a new pod.
        streamguard/metrics-port: {{ int .Values.metricsPort | quote }}
    spec:
      {{- include "streamguard.scheduling" . | nindent 6 }}
      serviceAccountName: {{ .Release.Name | quote }}
      terminationGracePeriodSeconds: {{ int .Values.drainSeconds }}
      hostPID: true
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      containers:
        # It declares no port, since two pods that did could not run on one node.
        - name: streamguard
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - run
            - --policy=/etc/streamguard/policy.toml
            - --watch
            - --take-over
            {{- if .Values.shutAtBoot }}
            - --boot-unit=/run/streamguard/units
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          securityContext:
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [NET_ADMIN, SYS_ADMIN, SYS_PTRACE]
            seccompProfile: {type: RuntimeDefault}
            # The default profile hides the namespace of any process that lacks that profile.
            appArmorProfile: {type: Unconfined}
          resources: {{ toJson .Values.resources }}
          readinessProbe:
            exec: {command: [streamguard, probe, ready]}
            {{- toYaml .Values.probes | nindent 12 }}
          livenessProbe:
            exec: {command: [streamguard, probe, live]}
            initialDelaySeconds: 30
            {{- toYaml .Values.probes | nindent 12 }}
            terminationGracePeriodSeconds: 10
          volumeMounts:
            - {name: policy, mountPath: /etc/streamguard, readOnly: true}
            - {name: state, mountPath: /var/lib/streamguard}
            - {name: locks, mountPath: /run/streamguard}
            - {name: pins, mountPath: /run/streamguard/pins}
            - {name: cgroup, mountPath: /run/streamguard/cgroup, readOnly: true}
            {{- if .Values.shutAtBoot }}
            - {name: units, mountPath: /run/streamguard/units}
            {{- end }}
            {{- if .Values.sidecar.enabled }}
            - {name: verdict, mountPath: /run/gpu-verdict}
            {{- end }}
      volumes:
        - name: policy
          projected:
            sources:
              - configMap: {name: {{ .Release.Name | quote }}}
              {{- with .Values.secretName }}
              - secret: {name: {{ quote . }}}
              {{- end }}
        - name: state
          hostPath: {path: /var/lib/streamguard, type: DirectoryOrCreate}
        - name: locks
          emptyDir: {}
        # The pins live on the host, so that a dead pod leaves the ports shut.
        - name: pins
          hostPath: {path: /sys/fs/bpf/streamguard, type: DirectoryOrCreate}
        - name: cgroup
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        {{- if .Values.shutAtBoot }}
        - name: units
          hostPath: {path: /etc/systemd/system, type: Directory}
        {{- end }}
        {{- if .Values.sidecar.enabled }}
        - name: verdict
          hostPath: {path: /run/gpu-verdict, type: DirectoryOrCreate}
        {{- end }}
