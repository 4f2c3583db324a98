"""Named process groups, checked collectives and real aborts for Lightning Fabric and Trainer."""

# ruff: noqa: E402
from fabric_pg._cli import answer_early as _answer_early

# Importing torch takes seconds, which `fabric-pg --help` should not.
_answer_early()

import sys as _sys

import torch as _torch

from fabric_pg._cli import answer_unusable as _answer_unusable
from fabric_pg._patches.versions import explain_failed_import as _explain_failed_import

try:
    from fabric_pg._api.collective import TorchCollective
    from fabric_pg._api.gloo_collective import GlooCollective
    from fabric_pg._api.group import Group
    from fabric_pg._api.registry import Registry
    from fabric_pg._api.report import Report, Wait
    from fabric_pg._api.restartable import restartable
    from fabric_pg._api.status import GroupStatus, PendingCall, Status
    from fabric_pg._comm.work import Work
    from fabric_pg._errors import (
        AbortedError,
        CollectiveError,
        CollectiveTimeoutError,
        GroupClosedError,
        GroupError,
        GroupExistsError,
        MismatchError,
        NotAMemberError,
        PeerFailedError,
        UnknownGroupError,
    )
    from fabric_pg._lightning.attach import Attachment
    from fabric_pg._lightning.connectors import accept_in_cli as _accept_in_cli
    from fabric_pg._metrics.binding import MetricBinding
    from fabric_pg._runtime.abort_steps import Abort, AbortState, AbortTorchDistributed
    from fabric_pg._runtime.recovery import Recovery
except (AttributeError, ImportError) as _error:
    # These modules read private names of torch as they are imported.
    if (_verdict := _explain_failed_import()) is None:
        raise
    _answer_unusable(_verdict.what, _verdict.cure)
    raise ImportError(f"{_verdict.what}\n{_verdict.cure}") from _error

__all__ = [
    "Abort",
    "AbortState",
    "AbortTorchDistributed",
    "AbortedError",
    "Attachment",
    "CollectiveError",
    "CollectiveTimeoutError",
    "GlooCollective",
    "Group",
    "GroupClosedError",
    "GroupError",
    "GroupExistsError",
    "GroupStatus",
    "MetricBinding",
    "MismatchError",
    "NotAMemberError",
    "PeerFailedError",
    "PendingCall",
    "Recovery",
    "Registry",
    "Report",
    "Status",
    "TorchCollective",
    "UnknownGroupError",
    "Wait",
    "Work",
    "restartable",
]

# Tracebacks and pickles show the public names, so the private modules are free to move.
for _name in __all__:
    globals()[_name].__module__ = __name__
# Pickles of release 0.1.0 name classes of these two modules.
for _name in ("status", "restartable"):
    _sys.modules[f"{__name__}._{_name}"] = _sys.modules[f"{__name__}._api.{_name}"]

# Both are asked before any collective is constructed, and both concern our own classes only.
_torch.serialization.add_safe_globals([GlooCollective, Group, TorchCollective])
_accept_in_cli(TorchCollective)
