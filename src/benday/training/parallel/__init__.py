"""What a step needs on several ranks: buckets for collectives, and gathers of sharded weights."""
