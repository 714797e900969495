apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "watchdog.name" . }}
  labels: {{- include "watchdog.labels" . | nindent 4 }}
  annotations: {{- toYaml .Values.serviceAccountAnnotations | nindent 4 }}
{{- $role := printf "%s.%s" (include "watchdog.name" .) .Release.Namespace }}
{{- range include "watchdog.namespaces" . | fromJsonArray }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $role }}
  namespace: {{ quote . }}
  labels: {{- include "watchdog.labels" $ | nindent 4 }}
rules:
  # To scale or suspend them, and note on them how they were. The scale subresource could not write that note.
  - {apiGroups: [apps], resources: [deployments, statefulsets], verbs: [list, patch]}
  - {apiGroups: [batch], resources: [cronjobs, jobs], verbs: [list, patch]}
  # To tell which Deployment a pod belongs to.
  - {apiGroups: [apps], resources: [replicasets], verbs: [list]}
  # To end bare pods, and to cut short the grace period of the others.
  - {apiGroups: [""], resources: [pods], verbs: [list, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $role }}
  namespace: {{ quote . }}
  labels: {{- include "watchdog.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ $role }}
subjects:
  - kind: ServiceAccount
    name: {{ include "watchdog.name" $ }}
    namespace: {{ quote $.Release.Namespace }}
{{- end }}
