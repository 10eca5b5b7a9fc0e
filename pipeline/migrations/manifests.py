"""Each earlier shape of a JSON file is rewritten as the next one here. Nothing is written back."""

from collections.abc import Callable
from typing import Any

from prectr.pipeline.errors import UserError

Content = dict[str, Any]


def _with_first_default_model(run: Content) -> Content:
    """The default model of version 1 was dcnv2, and the same command must go on with it.

    It had no calibration either, and a run that it began ends as it would have.
    """
    run = run | {"calibrates": False}
    if run["settings"].get("model.name") != "dcnv2":
        return run
    return run | {"defaults": run.get("defaults", {}) | {"model.name": "dcnv2"}}


def _without_blends(run: Content) -> Content:
    """Up to version 2, finetuning trained a backbone's weights further, and kept exact tallies."""
    reuse = {"finetune.reuse": "weights"}
    kept = {name: run.get(name, {}) | reuse for name in ("settings", "defaults")}
    return run | kept | {"exact_tallies": True}


def _with_splitting(prepared: Content) -> Content:
    """Up to version 2, the order of the rows stood for time wherever the split was not random."""
    request = prepared["request"]
    is_random = not (request.get("valid files") or request.get("data.split_by"))
    splitting = {
        "is_random": is_random,
        "is_timed": not is_random,
        "column": request.get("data.split_by"),
    }
    return prepared | {"splitting": splitting | {"has_moments": prepared.get("timed", False)}}


_UPGRADES: dict[tuple[str, int], Callable[[Content], Content]] = {
    ("prepared.json", 2): _with_splitting,
    ("result.json", 2): lambda result: {"split": "", "refitted": [], "warnings": []} | result,
    ("run.json", 1): _with_first_default_model,
    ("run.json", 2): _without_blends,
}
"""Each function takes a file of this name and version to the next. Most steps only add keys that
have a default, and need none."""


def check_version(path: str, found: int, newest: int) -> None:
    """Refuse a stored file whose format is newer than any that this release reads."""
    if found > newest:
        raise UserError(f"{path} was written by a newer prectr. Upgrade to read it.")


def upgraded(path: str, content: Content, newest: int) -> Content:
    """Return a JSON file's content in the shape of the newest version."""
    check_version(path, content["format_version"], newest)
    for version in range(content["format_version"], newest):
        if upgrade := _UPGRADES.get((path.rpartition("/")[2], version)):
            content = upgrade(content)
    return content | {"format_version": newest}
