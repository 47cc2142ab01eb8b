{{- if eq .Values.store.type "bundled" }}
{{- $name := printf "%s-store" (include "warmturn.name" .) }}
{{- $component := list . "store" }}
{{- $store := .Values.store.bundled }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "warmturn.labels" $component | nindent 4 }}
spec:
  selector: {{- include "warmturn.selector" $component | nindent 4 }}
  ports:
    - {name: valkey, port: 6379, targetPort: valkey, appProtocol: tcp}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "warmturn.labels" $component | nindent 4 }}
spec:
  serviceName: {{ $name }}
  replicas: 1
  selector:
    matchLabels: {{- include "warmturn.selector" $component | nindent 6 }}
  template:
    metadata:
      # Without the version, so that upgrading warmturn does not restart its store.
      labels: {{- include "warmturn.selector" $component | nindent 8 }}
    spec:
      {{- include "warmturn.podBasics" . | nindent 6 }}
      containers:
        - name: valkey
          image: {{ $store.image | quote }}
          command: [valkey-server]
          args:
            - --dir
            - /data
            - --appendonly
            - "yes"
            - --appendfsync
            - always
            - --save
            - ""
            - --maxmemory-policy
            - noeviction
            - --maxmemory
            - {{ $store.maxMemory | quote }}
            - --requirepass
            - $(PASSWORD)
          env:
            - name: PASSWORD
              valueFrom:
                secretKeyRef: {name: {{ include "warmturn.storeSecret" . | quote }}, key: password}
          ports:
            - {name: valkey, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: valkey}
            periodSeconds: 2
          resources: {{- toYaml $store.resources | nindent 12 }}
          securityContext: {{- toYaml .Values.securityContext | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    {{- include "warmturn.claim" (list . "data" $store.size) | nindent 4 }}
{{- end }}
