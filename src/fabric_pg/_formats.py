"""The version of what our objects put in a pickle."""

from typing import Any

FORMAT_VERSION = 1


def require_known_format(instance: object, state: dict[str, Any]) -> None:
    if state["version"] > FORMAT_VERSION:
        raise ValueError(
            f"This {type(instance).__name__} was saved in format {state['version']}, and this fabric-pg reads "
            f"up to {FORMAT_VERSION}. Upgrade fabric-pg."
        )
