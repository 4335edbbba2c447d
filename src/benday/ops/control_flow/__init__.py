"""Branches, loops, and the checks that can stop a step."""
