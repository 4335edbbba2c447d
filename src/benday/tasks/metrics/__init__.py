"""The figures that tasks report."""
