{{- if .Values.gateway.enabled }}
{{- $name := include "warmturn.name" . }}
{{- $labels := include "warmturn.labels" (list . "entrance") }}
apiVersion: gateway.networking.k8s.io/v1
kind: GRPCRoute
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  parentRefs: {{ toJson .Values.gateway.parentRefs }}
  {{- with .Values.gateway.hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    - backendRefs:
        - {name: {{ $name }}, port: {{ .Values.service.port }}}
{{- if .Values.gateway.envoy }}
---
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: BackendTrafficPolicy
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  targetRefs:
    - {group: gateway.networking.k8s.io, kind: GRPCRoute, name: {{ $name }}}
  loadBalancer:
    type: ConsistentHash
    consistentHash:
      type: Headers
      headers:
        - name: x-routing-key
  # Envoy's default would cut a stream after 15 seconds.
  timeout:
    http:
      requestTimeout: 0s
      maxStreamDuration: 0s
{{- end }}
{{- if .Values.tls.enabled }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: BackendTLSPolicy
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  targetRefs:
    - {group: "", kind: Service, name: {{ $name }}, sectionName: grpc}
  validation:
    hostname: {{ include "warmturn.tlsName" . }}
    caCertificateRefs:
      - {group: "", kind: ConfigMap, name: {{ .Values.gateway.caConfigMap | quote }}}
{{- end }}
{{- end }}
