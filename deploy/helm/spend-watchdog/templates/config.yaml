{{- if not .Values.config }}{{ fail "config is required: see values.yaml" }}{{ end }}
{{- $default := dict "hostname" (printf "%s/%s" .Release.Namespace (include "watchdog.name" .)) }}
{{- $fixed := dict "state_dir" "/var/lib/spend-watchdog" "metrics" "0.0.0.0:9464" }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "watchdog.name" . }}
  labels: {{- include "watchdog.labels" . | nindent 4 }}
data:
  config.yaml: | {{- mergeOverwrite $default .Values.config $fixed | toYaml | nindent 4 }}
