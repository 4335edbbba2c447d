"""The seam, and the machines behind it.

graph --plan(Target)--> Schedule --Backend.compile--> Image --Device--> results
"""
