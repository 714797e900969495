apiVersion: v1
kind: Service
metadata:
  name: {{ include "watchdog.name" . }}
  labels: {{- include "watchdog.labels" . | nindent 4 }}
spec:
  selector: {{- include "watchdog.labels" . | nindent 4 }}
  ports:
    {{- range $name, $port := merge (dict "metrics" 9464) .Values.ports }}
    - name: {{ $name }}
      port: {{ $port }}
    {{- end }}
