"""What is in public_api.txt must keep working.

To add to it: python tests/api/test_public_api.py > tests/api/public_api.txt
"""

import dataclasses
import inspect
import re
from collections.abc import Mapping
from pathlib import Path

import fabric_pg
import fabric_pg.testing

# Users get these from the package, and never make one.
HANDED_OUT = (
    "Attachment",
    "Group",
    "MetricBinding",
    "Recovery",
    "Registry",
    "Report",
    "Wait",
    "Work",
    "Status",
    "GroupStatus",
    "PendingCall",
)


def signature(function):
    found = inspect.signature(function)
    parameters = [it.replace(annotation=it.empty) for it in found.parameters.values() if it.name != "self"]
    return re.sub("<object .*?>", "...", str(found.replace(parameters=parameters, return_annotation=found.empty)))


def describe(name, thing):
    if not inspect.isclass(thing):
        yield name + signature(thing)
        return
    bases = [it.__name__ for it in thing.__mro__[1:] if it.__name__ in fabric_pg.__all__ or it.__module__ == "builtins"]
    yield f"class {name}({', '.join(bases)})"
    members = {field.name for field in dataclasses.fields(thing)} if dataclasses.is_dataclass(thing) else set()
    members.update(key for it in thing.__mro__ if it.__module__.startswith("fabric_pg") for key in vars(it))
    for key in sorted(members):
        if not key.startswith("_") or (key == "__init__" and name not in HANDED_OUT):
            yield f"{name}.{key}{signature(it) if inspect.isroutine(it := getattr(thing, key, None)) else ''}"


def public_api():
    things = {name: getattr(fabric_pg, name) for name in fabric_pg.__all__}
    things |= {f"testing.{name}": getattr(fabric_pg.testing, name) for name in fabric_pg.testing.__all__}
    return [line for name, thing in things.items() for line in describe(name, thing)]


def test_the_public_names_and_signatures_are_pinned():
    assert public_api() == Path(__file__).with_name("public_api.txt").read_text().splitlines()


def test_the_package_has_no_other_public_name():
    assert {name for name in vars(fabric_pg) if not name.startswith("_")} == {*fabric_pg.__all__, "testing"}


def test_the_reference_has_every_name_and_each_has_a_docstring():
    things = {name: getattr(fabric_pg, name) for name in fabric_pg.__all__} | {"testing.run": fabric_pg.testing.run}
    reference = (Path(__file__).parents[2] / "docs/reference.md").read_text()
    assert set(re.findall(r"^::: fabric_pg\.(.*)", reference, re.MULTILINE)) == things.keys()
    for name, kind in list(things.items()):
        members = inspect.getmembers(kind, lambda member: inspect.isfunction(member) or isinstance(member, property))
        things |= {f"{name}.{key}": member for key, member in members if key[0] != "_" and key not in dir(Mapping)}
    assert [name for name, thing in things.items() if not thing.__doc__] == []


if __name__ == "__main__":
    print(*public_api(), sep="\n")
