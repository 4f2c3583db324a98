"""The only code that knows Lightning's insides."""

from fabric_pg._attach.hooks import Attachable, report
from fabric_pg._attach.install import accept_in_cli, install

__all__ = ["Attachable", "accept_in_cli", "install", "report"]
