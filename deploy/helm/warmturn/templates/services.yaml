{{- $name := include "warmturn.name" . }}
{{- $httpPort := include "warmturn.httpPort" . }}
{{- $entrance := list . (ternary "proxy" "server" .Values.haproxy.enabled) }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "warmturn.labels" (list . "entrance") | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "warmturn.selector" $entrance | nindent 4 }}
  ports:
    - name: grpc
      port: {{ .Values.service.port }}
      targetPort: grpc
      {{- if not .Values.tls.enabled }}
      appProtocol: kubernetes.io/h2c
      {{- end }}
    {{- with $httpPort }}
    - {name: http, port: {{ . }}, targetPort: http, appProtocol: {{ ternary "https" "http" $.Values.tls.enabled }}}
    {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-pods
  labels: {{- include "warmturn.labels" (list . "server") | nindent 4 }}
spec:
  clusterIP: None
  # HAProxy has its own checks, and so knows a pod's address by the time that it is ready.
  publishNotReadyAddresses: true
  selector: {{- include "warmturn.selector" (list . "server") | nindent 4 }}
  ports:
    - {name: metrics, port: {{ .Values.server.ports.metrics }}, targetPort: metrics, appProtocol: http}
