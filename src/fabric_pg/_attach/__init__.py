"""The only code that knows Lightning's insides."""

from fabric_pg._attach.attachable import Attachable
from fabric_pg._attach.install import accept_in_cli, install
from fabric_pg._attach.renumbering import renumber
from fabric_pg._attach.reporting import report

__all__ = ["Attachable", "accept_in_cli", "install", "renumber", "report"]
