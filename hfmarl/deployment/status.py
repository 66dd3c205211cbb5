"""Reads what members say of themselves. It loads no torch, so that it answers at once on a small device."""

import json
import time
from pathlib import Path
from typing import Any

import psutil

from hfmarl.errors import UserError

MANIFEST, STATUS_FILE = "bundle.json", "state/status.json"


def read_status(bundle: Path) -> dict[str, Any]:
    try:
        status = json.loads((bundle / STATUS_FILE).read_bytes())
    except (OSError, ValueError):
        return {"name": bundle.name, "running": False, "problems": []}
    try:
        process = psutil.Process(status["pid"])
        # Setting the clock moves every start time, so the member's own freshness counts as proof too.
        same = abs(process.create_time() - status["started"]) < 1 or abs(time.time() - status["written"]) < 15
        running = same and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        running = False
    return {**status, "running": running, "problems": status["problems"] if running else []}


def read_statuses(folder: Path) -> list[dict[str, Any]]:
    """Of one bundle, or of every bundle in a deployment's folder."""
    manifests = [*folder.glob(MANIFEST), *sorted(folder.glob(f"*/{MANIFEST}"))]
    if not manifests:
        raise UserError(f"{folder} is neither a bundle nor a folder of bundles. `hfmarl deploy init` writes them.")
    return [read_status(manifest.parent) for manifest in manifests]
