"""Making sure that TLS can work, and that it is TLS."""

import functools
import os
import re
import ssl
import tempfile

import torch.distributed as dist

from fabric_pg._c10d.backends import new_gloo_backend, new_gloo_device
from fabric_pg._compat import TORCH_VERSION
from fabric_pg._process.clock import Deadline
from fabric_pg._process.environment import environment_set, redirected
from fabric_pg._process.threads import Task

KEY, CERTIFICATE, CA_FILE, CA_PATH = (
    f"GLOO_DEVICE_TRANSPORT_TCP_TLS_{name}" for name in ("PKEY", "CERT", "CA_FILE", "CA_PATH")
)
_TRIAL_SECONDS = 10.0


def require_files() -> None:
    key, certificate, ca_file, ca_path = (os.environ.get(name) or None for name in (KEY, CERTIFICATE, CA_FILE, CA_PATH))
    needs = {KEY: key, CERTIFICATE: certificate, f"{CA_FILE} or {CA_PATH}": ca_file or ca_path}
    if unset := [name for name, value in needs.items() if not value]:
        raise ValueError(f"'tcp_tls' needs a key, a certificate and a CA. Set {', and '.join(unset)}.")
    for name, path in {KEY: key, CERTIFICATE: certificate, CA_FILE: ca_file, CA_PATH: ca_path}.items():
        exists, kind = (os.path.isdir, "folder") if name == CA_PATH else (os.path.isfile, "file")
        if path and not (exists(path) and os.access(path, os.R_OK)):
            raise ValueError(f"{name}={path} is no {kind} that this rank can read.")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        # Without a password, OpenSSL would ask the terminal for one.
        context.load_cert_chain(str(certificate), key, password="")
    except ssl.SSLError as error:
        raise ValueError(
            f"{CERTIFICATE}={certificate} and {KEY}={key} must be a PEM certificate and its unencrypted key: {error}"
        ) from None
    try:
        context.load_verify_locations(ca_file, ca_path)
    except ssl.SSLError as error:
        raise ValueError(f"{CA_FILE}={ca_file} must hold PEM certificates: {error}") from None


@functools.cache
def require_handshakes() -> None:
    """Some builds of torch take the TLS settings and then connect in plain text, without a word.

    So two ranks in this process, which trust no CA at all, try to connect. They must fail, and for that reason.
    """
    with (
        tempfile.TemporaryDirectory() as no_authorities,
        open(os.devnull, "w") as nowhere,
        # torch logs the failure that we hope for.
        redirected(2, nowhere.fileno()),
    ):
        with environment_set({CA_FILE: None, CA_PATH: no_authorities}):
            devices = [new_gloo_device(address="127.0.0.1") for _ in range(2)]
        store, deadline = dist.HashStore(), Deadline(_TRIAL_SECONDS)
        ends = [
            Task("connect", functools.partial(new_gloo_backend, store, rank, 2, [device], _TRIAL_SECONDS))
            for rank, device in enumerate(devices)
        ]
        errors = [str(end.error or "") if end.poll(deadline.remaining) else "no answer" for end in ends]
    if not any(errors):
        raise ValueError(
            f"'tcp_tls' is refused: Gloo connected without checking any certificate, so the data would travel in "
            f"plain text. Either torch {TORCH_VERSION} has the fault of PyPI's builds from 2.8 on, or the "
            "process has used Gloo before. Use a torch whose TLS works, or encrypt the network itself."
        )
    if not any(re.search("SSL_do_handshake|handshake was not", error) for error in errors):
        raise ValueError(f"'tcp_tls' does not work in this process: {max(errors, key=len).splitlines()[0]}")
