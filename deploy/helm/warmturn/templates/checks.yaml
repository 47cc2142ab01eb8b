{{- with .Values }}
{{- if and (eq .store.type "embedded") (gt (int (include "warmturn.mostReplicas" $)) 1) }}
{{- fail "more than one replica needs a shared store: set store.type to bundled or external, or replicaCount to 1 with no autoscaling" }}
{{- end }}
{{- if ne (eq .store.type "external") (not (empty .store.url)) }}
{{- fail "store.type=external and store.url go together" }}
{{- end }}
{{- if regexMatch ":[^/@]*@|[?&]password=" .store.url }}
{{- fail "store.url would show its password to anyone who can read the pod: put that in store.existingSecret" }}
{{- end }}
{{- if and (.sharedCache).url (.sharedCache).existingClaim }}
{{- fail "sharedCache.url and sharedCache.existingClaim are both set: give one of them" }}
{{- end }}
{{- if has .server.precision (ternary (list "fp16" "bf16") (list "fp32") (eq .profile "cpu")) }}
{{- fail (printf "server.precision=%s does not run on %s" .server.precision .profile) }}
{{- end }}
{{- if ne .tls.enabled (not (empty .tls.existingSecret)) }}
{{- fail "tls.enabled and tls.existingSecret go together" }}
{{- end }}
{{- if and .tls.mutual (not .tls.enabled) }}
{{- fail "tls.mutual needs tls.enabled" }}
{{- end }}
{{- if and .auth.existingSecret (not .auth.apiKeys) }}
{{- fail "auth.existingSecret needs auth.apiKeys" }}
{{- end }}
{{- if and .autoscaling.enabled (gt (int .autoscaling.minReplicas) (int .autoscaling.maxReplicas)) }}
{{- fail "autoscaling.minReplicas is above autoscaling.maxReplicas" }}
{{- end }}
{{- if and .haproxy.enabled (or .gateway.enabled .istio.enabled) }}
{{- fail "one proxy should hash the routing key: set haproxy.enabled=false beside gateway or istio" }}
{{- end }}
{{- if and .gateway.enabled (not .gateway.parentRefs) }}
{{- fail "gateway.enabled needs gateway.parentRefs" }}
{{- end }}
{{- if and .gateway.enabled (.http).enabled (not (and .gateway.hostnames .gateway.httpHostnames)) }}
{{- fail "with http, a gateway needs gateway.hostnames and gateway.httpHostnames, which must differ" }}
{{- end }}
{{- if and .gateway.enabled .tls.enabled (not .gateway.caConfigMap) }}
{{- fail "a gateway needs gateway.caConfigMap to check the replicas' certificate" }}
{{- end }}
{{- if and .istio.enabled .tls.enabled }}
{{- fail "Istio cannot read the routing key inside TLS: leave tls.enabled off, and let the mesh's mutual TLS encrypt" }}
{{- end }}
{{- end }}

{{- /* In a rolling update, the first new pod would migrate the store while the older ones still take calls. */}}
{{- $name := include "warmturn.name" . }}
{{- $running := lookup "apps/v1" "StatefulSet" .Release.Namespace $name }}
{{- $format := index .Chart.Annotations "warmturn/store-format" }}
{{- if and $running (ne .Values.store.type "embedded") (ne $format (dig "metadata" "annotations" "warmturn/store-format" "" $running)) }}
{{- fail (printf "this version moves the session store to format %s, which the running servers cannot use. Back up the store, stop them with `kubectl -n %s delete statefulset %s --cascade=foreground`, and upgrade again" $format .Release.Namespace $name) }}
{{- end }}
