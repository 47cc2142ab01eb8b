{{/* Short enough for a StatefulSet's revision label, with the longest suffix. */}}
{{- define "warmturn.name" -}}
{{- $name := ternary .Release.Name (printf "%s-warmturn" .Release.Name) (contains "warmturn" .Release.Name) -}}
{{- .Values.fullnameOverride | default $name | replace "." "-" | trunc 44 | trimSuffix "-" -}}
{{- end -}}

{{/* These take a list: the root, and the component. */}}
{{- define "warmturn.selector" -}}
app.kubernetes.io/name: warmturn
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{- define "warmturn.labels" -}}
{{ include "warmturn.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end -}}

{{- define "warmturn.spread" -}}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "warmturn.selector" . | nindent 8 }}
{{- end -}}

{{/* Takes a list: the root, the volume's name, and its size. */}}
{{- define "warmturn.claim" -}}
- metadata:
    name: {{ index . 1 }}
  spec:
    accessModes: [ReadWriteOnce]
    {{- with (first .).Values.persistence.storageClass }}
    storageClassName: {{ . | quote }}
    {{- end }}
    resources:
      requests:
        storage: {{ last . | quote }}
{{- end -}}

{{- define "warmturn.podBasics" -}}
automountServiceAccountToken: false
# A Service named warmturn would set WARMTURN_* variables, which the server reads as options.
enableServiceLinks: false
securityContext: {{- toYaml .Values.podSecurityContext | nindent 2 }}
{{- with .Values.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end -}}

{{- define "warmturn.mostReplicas" -}}
{{- ternary .Values.autoscaling.maxReplicas .Values.replicaCount .Values.autoscaling.enabled -}}
{{- end -}}

{{- define "warmturn.graceSeconds" -}}
{{- with .Values.server }}{{ add .preStopSeconds .drainSeconds .saveSeconds }}{{ end -}}
{{- end -}}

{{- define "warmturn.tlsName" -}}
{{- .Values.tls.serverName | default (printf "%s.%s.svc" (include "warmturn.name" .) .Release.Namespace) -}}
{{- end -}}

{{- define "warmturn.keysSecret" -}}
{{- .Values.auth.existingSecret | default (printf "%s-keys" (include "warmturn.name" .)) -}}
{{- end -}}

{{- define "warmturn.storeSecret" -}}
{{- .Values.store.existingSecret | default (printf "%s-store" (include "warmturn.name" .)) -}}
{{- end -}}

{{/* Takes a list: the root, a Secret's name, and a key. An upgrade keeps the value that the install made. */}}
{{- define "warmturn.lastingSecret" -}}
{{- $secret := lookup "v1" "Secret" (first .).Release.Namespace (index . 1) -}}
{{- dig "data" (last .) "" ($secret | default dict) | b64dec | default (randAlphaNum 40) -}}
{{- end -}}

{{/* The HTTP port, or nothing if it is off. An upgrade that reuses older values has no `http`. */}}
{{- define "warmturn.httpPort" -}}
{{- if (.Values.http).enabled }}{{ .Values.http.port | default 8000 }}{{ end }}
{{- end }}
