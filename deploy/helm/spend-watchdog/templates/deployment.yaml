apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "watchdog.name" . }}
  labels: {{- include "watchdog.labels" . | nindent 4 }}
spec:
  # Its state is one SQLite file, so two must never run at once.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "watchdog.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "watchdog.labels" . | nindent 8 }}
    spec:
      serviceAccountName: {{ include "watchdog.name" . }}
      automountServiceAccountToken: {{ ne (include "watchdog.namespaces" .) "[]" }}
      enableServiceLinks: false
      priorityClassName: {{ quote .Values.priorityClassName }}
      imagePullSecrets: {{- toYaml .Values.imagePullSecrets | nindent 8 }}
      nodeSelector: {{- toYaml .Values.nodeSelector | nindent 8 }}
      tolerations: {{- toYaml .Values.tolerations | nindent 8 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: watchdog
          image: {{ required "image is required: build the project's Dockerfile, and push it" .Values.image | quote }}
          env:
            - name: SPEND_WATCHDOG_COMMAND_PREFIX  # So that an alert's resume command works as typed.
              value: {{ include "watchdog.exec" . }}
            - name: CREDENTIALS_DIRECTORY  # Not the image's /run/secrets: the account's token is mounted below that.
              value: /run/credentials
          ports:
            - {name: metrics, containerPort: 9464}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            # The whole folder: with subPath, a changed ConfigMap would never reach the pod.
            - {name: config, mountPath: /etc/spend-watchdog, readOnly: true}
            - {name: state, mountPath: /var/lib/spend-watchdog}
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.secret }}
            - {name: secrets, mountPath: /run/credentials, readOnly: true}
            {{- end }}
      volumes:
        - name: config
          configMap:
            name: {{ include "watchdog.name" . }}
        - name: state
          persistentVolumeClaim:
            claimName: {{ include "watchdog.name" . }}
        - name: tmp
          emptyDir: {sizeLimit: 64Mi}
        {{- with .Values.secret }}
        - name: secrets
          secret:
            secretName: {{ quote . }}
            defaultMode: 0440
        {{- end }}
