"""Fills the table of patches into the manual as MkDocs builds it."""

from fabric_pg._patches.table import Patch


def on_page_markdown(markdown: str, **_: object) -> str:
    rows = (f"| {patch.library} | `{patch.path}` | {patch.reason} |" for patch in Patch)
    return markdown.replace("<!-- patches -->", "\n".join(["| Library | Attribute | Why |", "|---|---|---|", *rows]))
