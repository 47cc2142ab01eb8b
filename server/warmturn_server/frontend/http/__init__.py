"""OpenAI's API over HTTP, translated to the same services as gRPC."""
