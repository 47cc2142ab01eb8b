{{- if .Values.gateway.enabled }}
{{- $name := include "warmturn.name" . }}
{{- $httpPort := include "warmturn.httpPort" . }}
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
{{- if $httpPort }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  parentRefs: {{ toJson .Values.gateway.parentRefs }}
  hostnames: {{ toJson .Values.gateway.httpHostnames }}
  rules:
    - matches:
        - path: {type: PathPrefix, value: /v1}
      backendRefs:
        - {name: {{ $name }}, port: {{ $httpPort }}}
{{- end }}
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
    {{- if $httpPort }}
    - {group: gateway.networking.k8s.io, kind: HTTPRoute, name: {{ $name }}}
    {{- end }}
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
    {{- if $httpPort }}
    - {group: "", kind: Service, name: {{ $name }}, sectionName: http}
    {{- end }}
  validation:
    hostname: {{ include "warmturn.tlsName" . }}
    caCertificateRefs:
      - {group: "", kind: ConfigMap, name: {{ .Values.gateway.caConfigMap | quote }}}
{{- end }}
{{- end }}
