{{- if .Values.networkPolicy.enabled }}
{{- $name := include "warmturn.name" . }}
{{- $httpPort := include "warmturn.httpPort" . }}
{{- $policy := .Values.networkPolicy }}
{{- $ports := .Values.server.ports }}
# Egress stays open, for the Hub, an external store, a bucket and a collector. The kubelet's probes need no rule.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-server
  labels: {{- include "warmturn.labels" (list . "server") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "warmturn.selector" (list . "server") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from: {{ toJson $policy.scrapers }}
      ports: [{port: {{ $ports.metrics }}}]
    {{- if .Values.haproxy.enabled }}
    - from:
        - podSelector:
            matchLabels: {{- include "warmturn.selector" (list . "proxy") | nindent 14 }}
      ports: [{port: {{ $ports.grpc }}}{{ with $httpPort }}, {port: {{ . }}}{{ end }}, {port: {{ $ports.metrics }}}]
    {{- else }}
    - from: {{ toJson $policy.clients }}
      ports: [{port: {{ $ports.grpc }}}{{ with $httpPort }}, {port: {{ . }}}{{ end }}]
    {{- end }}
{{- if .Values.haproxy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-proxy
  labels: {{- include "warmturn.labels" (list . "proxy") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "warmturn.selector" (list . "proxy") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from: {{ toJson $policy.clients }}
      ports: [{port: {{ $ports.grpc }}}{{ with $httpPort }}, {port: {{ . }}}{{ end }}]
{{- end }}
{{- if eq .Values.store.type "bundled" }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-store
  labels: {{- include "warmturn.labels" (list . "store") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "warmturn.selector" (list . "store") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "warmturn.selector" (list . "server") | nindent 14 }}
      ports: [{port: 6379}]
{{- end }}
{{- end }}
