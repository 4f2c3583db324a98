"""Background threads, also where Python starts none."""

import threading

import pytest
from harness import isolated

from fabric_pg._process.clock import Deadline
from fabric_pg._process.threads import Task, run_in_parallel


@pytest.fixture
def as_at_exit_in_python_3_12_2(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", refuse)


@pytest.mark.usefixtures("as_at_exit_in_python_3_12_2")
@isolated
def test_aborts_at_exit_run_in_parallel():
    meeting = threading.Barrier(3, timeout=30)
    assert run_in_parallel("abort", [meeting.wait] * 3, Deadline(60)) == []


@pytest.mark.usefixtures("as_at_exit_in_python_3_12_2")
@isolated
def test_aborts_at_exit_have_a_deadline():
    errors = run_in_parallel("abort", [threading.Event().wait, lambda: 1 / 0], Deadline(2))
    assert [type(error) for error in errors] == [TimeoutError, ZeroDivisionError]


def test_a_task_runs_inline_only_if_it_may(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert Task("abort", threading.get_ident, may_run_inline=True).result() == threading.get_ident()
    with pytest.raises(RuntimeError, match="can't start"):
        Task("connect", threading.get_ident)
