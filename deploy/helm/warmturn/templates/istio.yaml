{{- if .Values.istio.enabled }}
{{- $name := include "warmturn.name" . }}
{{- $httpPort := include "warmturn.httpPort" . }}
{{- $host := printf "%s.%s.svc.%s" $name .Release.Namespace .Values.clusterDomain }}
{{- $labels := include "warmturn.labels" (list . "entrance") }}
{{- /* Istio's default also repeats calls that a replica may have carried out. */}}
{{- $retries := dict "attempts" 2 "retryOn" "connect-failure,refused-stream" | toJson }}
apiVersion: networking.istio.io/v1
kind: DestinationRule
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  host: {{ $host }}
  trafficPolicy:
    tls:
      mode: ISTIO_MUTUAL
    loadBalancer:
      consistentHash:
        httpHeaderName: x-routing-key
---
apiVersion: networking.istio.io/v1
kind: VirtualService
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  hosts: {{ prepend .Values.istio.hosts $host | toJson }}
  gateways: {{ prepend .Values.istio.gateways "mesh" | toJson }}
  # A route has no timeout unless it sets one.
  http:
    {{- with $httpPort }}
    - match:
        - uri: {prefix: /v1/}
      route:
        - destination:
            host: {{ $host }}
            port: {number: {{ . }}}
      retries: {{ $retries }}
    {{- end }}
    - route:
        - destination:
            host: {{ $host }}
            port: {number: {{ .Values.service.port }}}
      retries: {{ $retries }}
{{- end }}
