"""Turns the command line's options into a loaded, checked model and its memory budgets."""
