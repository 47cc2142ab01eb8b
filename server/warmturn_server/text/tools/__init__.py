"""The ways in which models write tool calls: how to read each, force it, and tell which one a template uses."""
