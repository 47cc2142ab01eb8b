{{- $component := list . "server" }}
{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "warmturn.name" . }}
  labels: {{- merge (include "warmturn.labels" $component | fromYaml) .Values.serviceMonitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "warmturn.selector" $component | nindent 6 }}
  endpoints:
    - {port: metrics, path: /metrics, interval: {{ .Values.serviceMonitor.interval | quote }}}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "warmturn.name" . }}-dashboard
  labels: {{- merge (include "warmturn.labels" $component | fromYaml) .Values.dashboard.labels | toYaml | nindent 4 }}
data:
  warmturn.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
