"""The formats in which a tuned model is written. Each file holds one subclass of `OutputFormat`."""
