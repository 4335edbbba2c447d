"""Conversations: reading them, their templates, and which of their tokens are learned."""
