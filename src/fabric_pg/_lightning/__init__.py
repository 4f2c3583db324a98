"""The only code that knows Lightning's insides."""

from fabric_pg._lightning.attachable import Attachable
from fabric_pg._lightning.install import accept_in_cli, install
from fabric_pg._lightning.life_cycle import Attachment
from fabric_pg._lightning.renumbering import renumber
from fabric_pg._lightning.reporting import report
from fabric_pg._lightning.sweeps import forget_runs

__all__ = ["Attachable", "Attachment", "accept_in_cli", "forget_runs", "install", "renumber", "report"]
