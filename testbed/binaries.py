"""Finds etcd and the Kubernetes programs."""

import os
import shutil
from pathlib import Path

from testbed import SetupError


def find(program: str) -> Path:
    folders = [os.environ.get("KUBEBUILDER_ASSETS", ""), *os.get_exec_path()]
    if found := shutil.which(program, path=os.pathsep.join(filter(None, folders))):
        return Path(found)
    raise SetupError(f"{program} is missing; set KUBEBUILDER_ASSETS to a folder that holds it")


def require(*programs: str) -> None:
    """Make sure that `find` will succeed. Call it before isolation."""
    for program in programs:
        find(program)
