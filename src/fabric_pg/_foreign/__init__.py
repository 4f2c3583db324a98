"""Watches from outside the collectives that bypass ours: Lightning's, DDP's and plain `torch.distributed` ones.

It reads torch's flight recorder and the program's stack, and wraps the calls that it can reach.
"""
