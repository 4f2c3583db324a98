"""The versions of installed packages, without importing them."""

import importlib.metadata


def version_of(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
