"""The formats in which models write tool calls: parsing them, forcing them, and detecting a template's."""
