"""From the token ids of prompts to those of answers."""
