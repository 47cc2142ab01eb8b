"""Converts between text and tokens: chat templates, tokenizing, detokenizing, tool calls and grammars."""
