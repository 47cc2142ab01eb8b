"""OpenAI's API: Chat Completions, Completions, Responses, Conversations, models and embeddings."""
