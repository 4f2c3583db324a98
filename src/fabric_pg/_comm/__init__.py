"""Runs plans on an open group: on the CPU, on CUDA, or from the plan cache."""
