"""The gRPC API. It only translates between protobuf and the packages below."""
