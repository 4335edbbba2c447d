"""From the ids of prompts to those of answers."""
