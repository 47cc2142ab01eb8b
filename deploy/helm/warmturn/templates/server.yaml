{{- $name := include "warmturn.name" . }}
{{- $httpPort := include "warmturn.httpPort" . }}
{{- $shared := .Values.sharedCache | default dict }}
{{- $component := list . "server" }}
{{- $server := .Values.server }}
{{- $persistence := .Values.persistence }}
{{- $isEmbedded := eq .Values.store.type "embedded" }}
{{- $claimsModels := and $persistence.models.enabled (not $persistence.models.existingClaim) }}
{{- $hubSecret := .Values.huggingFace.existingSecret | default (ternary "" (printf "%s-hub" $name) (empty .Values.huggingFace.token)) }}
# A StatefulSet, so that a replaced pod gets its sessions and their saved caches back.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "warmturn.labels" $component | nindent 4 }}
  annotations:
    warmturn/store-format: {{ index .Chart.Annotations "warmturn/store-format" | quote }}
spec:
  serviceName: {{ $name }}-pods
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicaCount }}
  {{- end }}
  podManagementPolicy: Parallel
  updateStrategy:
    type: RollingUpdate
  minReadySeconds: {{ $server.minReadySeconds }}
  {{- if not $isEmbedded }}
  # A replica that is gone for good cannot remove the caches of sessions that are deleted later.
  persistentVolumeClaimRetentionPolicy:
    whenDeleted: Delete
    whenScaled: Delete
  {{- end }}
  selector:
    matchLabels: {{- include "warmturn.selector" $component | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "warmturn.labels" $component | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "warmturn.podBasics" . | nindent 6 }}
      {{- include "warmturn.spread" $component | nindent 6 }}
      terminationGracePeriodSeconds: {{ include "warmturn.graceSeconds" . }}
      {{- range $field := list "runtimeClassName" "serviceAccountName" "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
      {{- with index $.Values $field }}
      {{ $field }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      containers:
        - name: server
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default (printf "%s-%s" .Chart.AppVersion .Values.profile) }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - serve
            - {{ printf "--model=%s" .Values.model | quote }}
            {{- range $flag, $sources := dict "model" .Values.models "adapter" .Values.adapters }}
            {{- range $name, $source := $sources }}
            - {{ printf "--%s=%s=%s" $flag $name $source | quote }}
            {{- end }}
            {{- end }}
            {{- range $flag, $value := dict "adapter-dir" .Values.adapterDir "revision" .Values.revision "gguf-file" .Values.ggufFile "adapter" .Values.adapter "draft-model" .Values.draftModel }}
            {{- if $value }}
            - {{ printf "--%s=%s" $flag $value | quote }}
            {{- end }}
            {{- end }}
            - --device={{ .Values.profile }}
            - "--listen={{ $server.host }}:{{ $server.ports.grpc }}"
            - "--health-listen={{ $server.host }}:{{ $server.ports.health }}"
            - "--metrics-listen={{ $server.host }}:{{ $server.ports.metrics }}"
            {{- if $httpPort }}
            - "--http-listen={{ $server.host }}:{{ $httpPort }}"
            {{- with .Values.http.origins }}
            - {{ printf "--http-origins=%s" (join "," .) | quote }}
            {{- end }}
            {{- with .Values.http.responseTtl }}
            - --response-ttl={{ . }}
            {{- end }}
            {{- end }}
            - --drain={{ $server.drainSeconds }}s
            - --data-dir=/models/warmturn
            - --kv-dir=/caches/kv
            {{- $optional := dict "precision" $server.precision "kv-memory" $server.kvMemory "kv-host-memory" $server.kvHostMemory "kv-disk" $server.kvDisk "default-ttl" $server.defaultTtl "otlp-endpoint" .Values.tracing.endpoint }}
            {{- range $flag, $value := $optional }}
            {{- if ne (toString $value) "" }}
            - {{ printf "--%s=%s" $flag (kindIs "string" $value | ternary $value (int64 $value) | toString) | quote }}
            {{- end }}
            {{- end }}
            {{- if or $shared.url $shared.existingClaim }}
            - {{ printf "--kv-shared=%s" ($shared.url | default "file:///shared") | quote }}
            - --kv-shared-size={{ $shared.size | default "100Gi" }}
            {{- end }}
            {{- if $isEmbedded }}
            - --store=sqlite:/sessions/sessions.db
            {{- else }}
            - {{ printf "--store=%s" (.Values.store.url | default (printf "valkey://%s-store:6379" $name)) | quote }}
            {{- end }}
            {{- if .Values.auth.apiKeys }}
            - --api-keys=/etc/warmturn/keys/keys.toml
            {{- else if not .Values.tls.mutual }}
            - --allow-unauthenticated
            {{- end }}
            {{- if .Values.tls.enabled }}
            - --tls-cert=/etc/warmturn/tls/tls.crt
            - --tls-key=/etc/warmturn/tls/tls.key
            {{- end }}
            {{- if .Values.tls.mutual }}
            - --tls-client-ca=/etc/warmturn/tls/ca.crt
            {{- end }}
            {{- range $server.extraArgs }}
            - {{ . | quote }}
            {{- end }}
          env:
            # As variables, so that server.extraArgs can override them.
            - {name: WARMTURN_LOG_FORMAT, value: json}
            {{- if not $isEmbedded }}
            - {name: WARMTURN_STORE_WAIT, value: 5m}
            {{- end }}
            - {name: HOME, value: /tmp}
            - {name: HF_HOME, value: /models/hub}
            {{- if or (eq .Values.store.type "bundled") (and (not $isEmbedded) .Values.store.existingSecret) }}
            - name: WARMTURN_STORE_PASSWORD
              valueFrom:
                secretKeyRef: {name: {{ include "warmturn.storeSecret" . | quote }}, key: password}
            {{- end }}
            {{- with $hubSecret }}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ . | quote }}, key: token}
            {{- end }}
            {{- with $server.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- with $shared.existingSecret }}
          envFrom:
            - secretRef: {name: {{ . | quote }}}
          {{- end }}
          ports:
            {{- range $port, $number := $server.ports }}
            - {name: {{ $port }}, containerPort: {{ $number }}}
            {{- end }}
            {{- with $httpPort }}
            - {name: http, containerPort: {{ . }}}
            {{- end }}
          startupProbe:
            grpc: {port: {{ $server.ports.health }}}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: {{ div (add $server.startupSeconds 1) 2 }}
          readinessProbe:
            grpc: {port: {{ $server.ports.health }}}
            # Disruption budgets ignore minReadySeconds, and so does this StatefulSet before Kubernetes 1.34.
            initialDelaySeconds: {{ $server.minReadySeconds }}
            periodSeconds: 3
            timeoutSeconds: 3
            failureThreshold: 2
          livenessProbe:
            grpc: {port: {{ $server.ports.health }}, service: liveness}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          {{- with $server.preStopSeconds }}
          # Endpoints are withdrawn while it still serves.
          lifecycle:
            preStop:
              sleep: {seconds: {{ . }}}
          {{- end }}
          {{- /* With no requests, Kubernetes takes the limits for them. */}}
          {{- $limits := dict "cpu" (dict "cpu" "2" "memory" "4Gi") "cuda" (dict "cpu" "2" "memory" "16Gi" "nvidia.com/gpu" 1) }}
          {{- $limits = mergeOverwrite (get $limits .Values.profile) (.Values.resources.requests | default dict) }}
          resources: {{- mergeOverwrite (dict "limits" $limits) .Values.resources | toYaml | nindent 12 }}
          securityContext: {{- toYaml .Values.securityContext | nindent 12 }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: models, mountPath: /models}
            - {name: caches, mountPath: /caches}
            {{- if $shared.existingClaim }}
            - {name: shared, mountPath: /shared}
            {{- end }}
            {{- if $isEmbedded }}
            - {name: sessions, mountPath: /sessions}
            {{- end }}
            {{- if .Values.auth.apiKeys }}
            - {name: keys, mountPath: /etc/warmturn/keys, readOnly: true}
            {{- end }}
            {{- if .Values.tls.enabled }}
            - {name: tls, mountPath: /etc/warmturn/tls, readOnly: true}
            {{- end }}
            {{- with $server.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- if $persistence.models.existingClaim }}
        - {name: models, persistentVolumeClaim: {claimName: {{ $persistence.models.existingClaim | quote }}}}
        {{- else if not $claimsModels }}
        - {name: models, emptyDir: {}}
        {{- end }}
        {{- with $shared.existingClaim }}
        - {name: shared, persistentVolumeClaim: {claimName: {{ . | quote }}}}
        {{- end }}
        {{- if not $persistence.caches.enabled }}
        - {name: caches, emptyDir: {}}
        {{- end }}
        {{- if .Values.auth.apiKeys }}
        - {name: keys, secret: {secretName: {{ include "warmturn.keysSecret" . | quote }}}}
        {{- end }}
        {{- if .Values.tls.enabled }}
        - {name: tls, secret: {secretName: {{ .Values.tls.existingSecret | quote }}}}
        {{- end }}
        {{- with $server.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
  {{- if or $claimsModels $persistence.caches.enabled $isEmbedded }}
  volumeClaimTemplates:
    {{- if $claimsModels }}
    {{- include "warmturn.claim" (list . "models" $persistence.models.size) | nindent 4 }}
    {{- end }}
    {{- if $persistence.caches.enabled }}
    {{- include "warmturn.claim" (list . "caches" $persistence.caches.size) | nindent 4 }}
    {{- end }}
    {{- if $isEmbedded }}
    {{- include "warmturn.claim" (list . "sessions" $persistence.sessions.size) | nindent 4 }}
    {{- end }}
  {{- end }}
