{{- $labels := include "warmturn.labels" (list . "server") }}
{{- if and .Values.auth.apiKeys (not .Values.auth.existingSecret) }}
{{- $key := include "warmturn.lastingSecret" (list . (include "warmturn.keysSecret" .) "api-key") }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "warmturn.keysSecret" . }}
  labels: {{- $labels | nindent 4 }}
data:
  api-key: {{ $key | b64enc }}
  keys.toml: {{ printf "[tenants.default]\nkeys = [\"sha256:%s\"]\n" (sha256sum $key) | b64enc }}
{{- end }}
{{- if and (eq .Values.store.type "bundled") (not .Values.store.existingSecret) }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "warmturn.storeSecret" . }}
  labels: {{- $labels | nindent 4 }}
data:
  password: {{ include "warmturn.lastingSecret" (list . (include "warmturn.storeSecret" .) "password") | b64enc }}
{{- end }}
{{- if and .Values.huggingFace.token (not .Values.huggingFace.existingSecret) }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "warmturn.name" . }}-hub
  labels: {{- $labels | nindent 4 }}
data:
  token: {{ .Values.huggingFace.token | b64enc }}
{{- end }}
