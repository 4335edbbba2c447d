"""The ops of neural networks' layers and losses."""
