"""`mindspeed-rope doctor`: is everything in place, and does it give the right numbers here?"""

from __future__ import annotations

import argparse
import contextlib
import json
import platform
import sys
import warnings
from importlib import metadata
from typing import Any

import torch
from tabulate import tabulate

from .. import samples
from ..megatron import manager, patch_all, releases, unpatch_all
from ..patching import PatchError
from ..runtime import backends
from . import checks

_PACKAGES = ("mindspeed-rope", "torch", "numba", "triton", "torch-npu", "transformer-engine")


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="mindspeed-rope doctor", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    as_json = parser.parse_args(argv).json
    # Megatron prints, and warns of every library that it lacks.
    with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        report = examine()
    print(json.dumps(report, indent=1) if as_json else _text(report))
    return 0 if report["passed"] else 1


def examine() -> dict[str, Any]:
    torch.manual_seed(0)
    device = samples.default_device()
    obstacles = {name: checks.obstacle(name, device) for name in backends.NAMES}
    found = [
        check
        for name, obstacle in obstacles.items()
        if obstacle is None
        for check in checks.kernels(name, device)
    ]
    found.append(checks.layer_norm(device))
    patches = []
    try:
        with samples.model_support():
            patch_all()
            patches = manager().report()
            found += checks.models(device)
    except (PatchError, ImportError) as error:
        found.append(checks.Check("patches", False, str(error)))
    finally:
        unpatch_all()
    return {
        "versions": {
            "python": platform.python_version(),
            "megatron": releases.describe(),
            **{name: _version(name) for name in _PACKAGES},
        },
        "device": str(device),
        "patches": [patch._asdict() for patch in patches],
        "backends": [
            {"name": name, "usable": not why, "reason": why or f"it serves calls on {device.type}"}
            for name, why in obstacles.items()
        ],
        "checks": [check._asdict() for check in found],
        "passed": all(check.passed for check in found),
    }


def _version(package: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=package)), None)


def _text(report: dict[str, Any]) -> str:
    sections: dict[str, list[Any]] = {
        "Versions": [(k, v or "not installed") for k, v in report["versions"].items()],
        "Patches": [(p["state"], p["target"], p["reason"]) for p in report["patches"]],
        "Back ends": [
            (b["name"], "usable" if b["usable"] else "not usable", b["reason"])
            for b in report["backends"]
        ],
        f"Checks on {report['device']}": [
            ("ok" if c["passed"] else "FAILED", c["name"], c["detail"]) for c in report["checks"]
        ],
    }
    failed = sum(not check["passed"] for check in report["checks"])
    parts = [
        f"{title}\n{tabulate(rows, tablefmt='plain', disable_numparse=True)}"
        for title, rows in sections.items()
    ]
    return "\n\n".join([*parts, f"{len(report['checks']) - failed} checks passed, {failed} failed"])
