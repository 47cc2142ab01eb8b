"""Turns a conversation or a prompt into its reply, with or without a session. Also scores and embeds."""
