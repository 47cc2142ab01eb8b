"""What callers and operators connect to: the call scope, API keys, quotas and health. `grpc/` only translates."""
