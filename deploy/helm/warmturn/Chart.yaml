apiVersion: v2
name: warmturn
description: Stateful chat sessions over gRPC, with their KV caches kept warm on ONNX Runtime
version: 0.1.0
appVersion: 0.1.0
annotations:
  # The format to which this version's servers move the session store.
  warmturn/store-format: "3"
# For the preStop hook's own sleep.
kubeVersion: ">=1.30.0-0"
