"""Holds a reply to a JSON Schema, a regular expression, a list of choices or a tool call, with llguidance."""
