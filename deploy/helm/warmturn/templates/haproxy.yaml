{{- if .Values.haproxy.enabled }}
{{- $name := printf "%s-proxy" (include "warmturn.name" .) }}
{{- $component := list . "proxy" }}
{{- $config := tpl (.Files.Get "files/haproxy.cfg") . }}
{{- $ports := .Values.server.ports }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  labels: {{- include "warmturn.labels" $component | nindent 4 }}
data:
  haproxy.cfg: {{ $config | replace "\r" "" | quote }}
  run.sh: {{ .Files.Get "files/run-haproxy.sh" | replace "\r" "" | quote }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "warmturn.labels" $component | nindent 4 }}
spec:
  replicas: {{ .Values.haproxy.replicaCount }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- include "warmturn.selector" $component | nindent 6 }}
  template:
    metadata:
      labels: {{- include "warmturn.selector" $component | nindent 8 }}
      annotations:
        checksum/config: {{ sha256sum $config }}
    spec:
      {{- include "warmturn.podBasics" . | nindent 6 }}
      {{- include "warmturn.spread" $component | nindent 6 }}
      # The image's stop signal, SIGUSR1, lets open streams finish.
      terminationGracePeriodSeconds: {{ add .Values.server.preStopSeconds .Values.server.drainSeconds 15 }}
      containers:
        - name: haproxy
          image: {{ .Values.haproxy.image | quote }}
          command: [sh, /etc/warmturn/proxy/run.sh, /etc/warmturn/proxy/haproxy.cfg, /etc/warmturn/tls]
          ports:
            - {name: grpc, containerPort: {{ $ports.grpc }}}
            - {name: health, containerPort: {{ $ports.health }}}
            {{- with include "warmturn.httpPort" . }}
            - {name: http, containerPort: {{ . }}}
            {{- end }}
          readinessProbe:
            httpGet: {port: health, path: /ready}
            initialDelaySeconds: 3
            periodSeconds: 3
          livenessProbe:
            httpGet: {port: health, path: /ready}
          {{- with .Values.server.preStopSeconds }}
          lifecycle:
            preStop:
              sleep: {seconds: {{ . }}}
          {{- end }}
          resources: {{- toYaml .Values.haproxy.resources | nindent 12 }}
          securityContext: {{- toYaml .Values.securityContext | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/warmturn/proxy, readOnly: true}
            {{- if .Values.tls.enabled }}
            - {name: tls, mountPath: /etc/warmturn/tls, readOnly: true}
            {{- end }}
      volumes:
        - {name: config, configMap: {name: {{ $name }}}}
        {{- if .Values.tls.enabled }}
        - {name: tls, secret: {secretName: {{ .Values.tls.existingSecret | quote }}}}
        {{- end }}
{{- end }}
