apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "watchdog.name" . }}
  labels: {{- include "watchdog.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep  # It holds the month's spend, and what a resume must put back.
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.storage.className }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ .Values.storage.size }}
