"""Collectives between hosts: a tree for the check and for small data, and two levels for large data."""
