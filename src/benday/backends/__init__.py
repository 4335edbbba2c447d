"""The interface between the compiler and a machine, and the back ends that implement it.

graph --plan(Target)--> Schedule --Backend.compile--> Executable --Device--> results
"""
