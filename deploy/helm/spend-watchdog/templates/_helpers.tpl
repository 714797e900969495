{{- define "watchdog.name" -}}
{{- if contains .Chart.Name .Release.Name -}}
{{ .Release.Name }}
{{- else -}}
{{ printf "%s-%s" .Release.Name .Chart.Name | trunc 63 | trimSuffix "-" }}
{{- end -}}
{{- end }}

{{- define "watchdog.labels" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* What goes before a command, to run it in the watchdog's pod. */}}
{{- define "watchdog.exec" -}}
kubectl -n {{ .Release.Namespace }} exec deploy/{{ include "watchdog.name" . }} --
{{- end }}

{{/* As a JSON list: the namespaces of the targets that use the pod's own account. */}}
{{- define "watchdog.namespaces" -}}
{{- $namespaces := list -}}
{{- range $name, $target := .Values.config.targets -}}
{{- if and (eq (lower (toString $target.type)) "kubernetes") (not $target.kubeconfig) -}}
{{- $namespace := required (printf "config.targets.%s needs a namespace" $name) $target.namespace -}}
{{- $namespaces = append $namespaces (toString $namespace) -}}
{{- end -}}
{{- end -}}
{{ $namespaces | uniq | toJson }}
{{- end }}
