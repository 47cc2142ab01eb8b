# In this folder: buf generate --output DIR. It needs protoc and these plugins on the PATH.
version: v2
managed:
  enabled: true
  # Only Go's import path is yours to choose: set it to where DIR/go is in your module.
  override:
    - file_option: go_package
      value: example.com/app/gen/warmturn/v1;warmturnv1
  disable:
    - file_option: java_package
    - file_option: java_outer_classname
    - file_option: java_multiple_files
plugins:
  - local: protoc-gen-go
    out: go
    opt: paths=source_relative
  - local: protoc-gen-go-grpc
    out: go
    opt: paths=source_relative
  - protoc_builtin: java
    out: java
  - local: protoc-gen-grpc-java
    out: java
