"""From a text or an image to a model's input."""
