"""A file for each task. `catalog.py` finds them, so a new one needs no entry anywhere."""
