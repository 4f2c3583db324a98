"""tells_a_secret.py TRANSPORT: rank 0 broadcasts, and rank 1 says what it could read on its test host's cable."""

import contextlib
import json
import socket
import sys

import lightning as L
import torch

from fabric_pg import GlooCollective

ALL_PROTOCOLS = socket.htons(3)
SECRETS = {"ours": b"the first secret", "lightning's": b"the second secret"}

plugin = GlooCollective(transport=sys.argv[1])
fabric = L.Fabric(accelerator="cpu", strategy="ddp", devices=1, num_nodes=2, plugins=[plugin])
fabric.launch()
with socket.socket(socket.AF_PACKET, socket.SOCK_RAW | socket.SOCK_NONBLOCK, ALL_PROTOCOLS) as tap:
    tap.bind(("eth0", 0))
    fabric.barrier()
    ours, theirs = (secret if fabric.is_global_zero else bytes(len(secret)) for secret in SECRETS.values())
    assert bytes(fabric.collective.broadcast(torch.tensor(list(ours), dtype=torch.uint8)).tolist()) == SECRETS["ours"]
    assert fabric.broadcast(theirs) == SECRETS["lightning's"]
    traffic = b""
    with contextlib.suppress(BlockingIOError):
        while True:
            traffic += tap.recv(1 << 16)
print("overheard", json.dumps([name for name, secret in SECRETS.items() if secret in traffic]))
