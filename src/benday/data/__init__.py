"""Tables, text, images and arrays, and their batches."""
