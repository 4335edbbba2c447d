"""What the training loop does beside taking steps and validating."""
