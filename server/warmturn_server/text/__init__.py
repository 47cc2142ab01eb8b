"""Between text and tokens: the chat template, the tokenizer, streaming decode and stop strings."""
