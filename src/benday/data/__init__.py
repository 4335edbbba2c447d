"""Data files, and the loop that trains on them."""
