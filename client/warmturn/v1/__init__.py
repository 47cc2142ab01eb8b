"""Generated from proto/warmturn/v1 by `make stubs`."""
