"""TLS. Each real job needs a new process, because torch allows a process one transport.

The jobs run where torch has the transport, such as PyPI's CUDA builds up to 2.11. It encrypts only up to 2.7.
"""

import json
import os
import re
import subprocess

import pytest
from harness import ROOT, fake, isolated
from test_network import alone, pretend

from fabric_pg._c10d.backends import HAS_LAZY_GLOO, probe_gloo_transport
from fabric_pg._network import tls, transports

needs_tls = pytest.mark.skipif(not transports.is_built("tcp_tls"), reason="this torch was built without TLS")
needs_working_tls = pytest.mark.skipif(HAS_LAZY_GLOO, reason="TLS does not encrypt from torch 2.8 on")


def issue(folder, name):
    """The variables for a certificate from a new CA."""
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    for command in (
        ["req", "-x509", *key, "-keyout", f"{name}.cakey", "-out", f"{name}.ca", "-subj", f"/CN={name}"],
        ["req", *key, "-keyout", f"{name}.key", "-out", f"{name}.csr", "-subj", "/CN=rank"],
        ["x509", "-req", "-in", f"{name}.csr", "-CA", f"{name}.ca", "-CAkey", f"{name}.cakey", "-set_serial", "1"],
    ):
        output = [] if command[0] == "req" else ["-out", f"{name}.crt"]
        subprocess.run(["openssl", *command, *output], cwd=folder, check=True, capture_output=True)
    return {
        tls.KEY: f"{folder}/{name}.key",
        tls.CERTIFICATE: f"{folder}/{name}.crt",
        tls.CA_FILE: f"{folder}/{name}.ca",
    }


def run_job(cluster, transport, variables):
    program = ROOT / "tests/programs/tells_a_secret.py"
    commands = {
        host: ([program, transport], {"NODE_RANK": str(node), **variables[node]}) for node, host in enumerate("ab")
    }
    return cluster.programs(commands, MASTER_ADDR="a")


def overheard(results):
    assert [code for code, _ in results] == [0, 0], results
    return json.loads(re.search("^overheard (.*)", results[1][1], re.M)[1])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({tls.CERTIFICATE: ""}, "Set GLOO_DEVICE_TRANSPORT_TCP_TLS_CERT"),
        ({tls.CA_FILE: ""}, "_CA_FILE or .*_CA_PATH"),
        ({tls.CERTIFICATE: "missing.crt"}, "_CERT=missing.crt is no file"),
        ({tls.CA_PATH: "own.ca"}, "_CA_PATH=own.ca is no folder"),
        ({tls.KEY: "own.cakey"}, "must be a PEM certificate and its unencrypted key"),
        ({tls.CA_FILE: "own.key"}, "must hold PEM certificates"),
    ],
)
@isolated
def test_files_that_cannot_work_are_refused_before_torch_is_asked(changes, message, tmp_path):
    asked = pretend("tcp_tls", "TCP_TLS transport does not support lazy init")
    os.chdir(tmp_path)
    os.environ.update(issue(tmp_path, "own") | changes)
    with pytest.raises(ValueError, match=message):
        alone(transport="tcp_tls")
    assert not asked


@isolated
def test_a_torch_that_only_says_tls_is_refused(tmp_path):
    probe_gloo_transport()
    transports._claimed.clear()
    transports.is_built = lambda name: True
    fake(probe_gloo_transport, lambda: "TCP_TLS transport does not support lazy init")
    os.environ.update(issue(tmp_path, "own"))
    with pytest.raises(ValueError, match="would travel in plain text"):
        alone(transport="tcp_tls")


@pytest.mark.slow
def test_plain_tcp_can_be_overheard(cluster):
    assert overheard(run_job(cluster, "tcp", [{}, {}])) == ["ours", "lightning's"]


@needs_tls
def test_tls_is_never_overheard(cluster, tmp_path):
    results = run_job(cluster, "tcp_tls", [issue(tmp_path, "own")] * 2)
    if HAS_LAZY_GLOO and results[0][0]:
        assert all(code and "would travel in plain text" in output for code, output in results), results
    else:
        assert overheard(results) == []
        assert not any("SSL" in output for _, output in results), results


@needs_tls
@needs_working_tls
def test_a_wrong_ca_is_refused(cluster, tmp_path):
    for code, output in run_job(cluster, "tcp_tls", [issue(tmp_path, "own"), issue(tmp_path, "other")]):
        assert code == 1, output
        assert re.search("PeerFailedError: rank . cannot connect(.*\n)+.*CA must have signed", output), output
