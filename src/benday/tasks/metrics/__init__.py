"""The metrics that tasks report."""
