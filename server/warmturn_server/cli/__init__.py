"""The `warmturn-server` commands and their options, and the quickstart behind `make run`."""
