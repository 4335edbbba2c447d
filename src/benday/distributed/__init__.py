"""Data-parallel training over MPI: the ranks, their collectives, and how they fail together."""
