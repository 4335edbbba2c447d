"""Replicas over MPI."""
