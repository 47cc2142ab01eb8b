"""The warmturn server. docs/architecture.md maps its packages."""

import os

# ONNX Runtime reads this once, on import; its own switch for telemetry comes too late.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# cuDNN's attention compiles a plan for each new batch shape, so it runs only where the first start chose it.
os.environ["ORT_ENABLE_CUDNN_FLASH_ATTENTION"] = "0"
# The cores belong to the model, and prompts are tokenized one at a time anyway.
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
# gRPC's own notices, such as one for each failed handshake, would bypass the log's format.
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
