"""The official nftables bindings, which turn nft's text into rules."""

import importlib.util
import re
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from kproxy.host.files import unnamed_file
from kproxy.netfilter.errors import UnsupportedError

_INSTALL = "install your distribution's python3-nftables package"
# Where distributions put the bindings. They are pure Python, so any interpreter can load them.
_PLACES = (
    "lib/python3/dist-packages",
    "lib/python3*/site-packages",
    "lib64/python3*/site-packages",
)
_ERROR = re.compile(r"^(?:\S+:(\d+):[\d-]+: )?(?:netlink: )?Error: (.*)$", re.MULTILINE)


class ScriptError(Exception):
    """libnftables refused a script."""

    def __init__(self, output: str) -> None:
        match = _ERROR.search(output)
        super().__init__(match[2] if match else output.strip())
        # The index of the line that failed, if nft names one.
        self.line = int(match[1]) - 1 if match and match[1] else None
        self.too_long = "Message too long" in output


@cache
def _bindings() -> Any:
    spec = importlib.util.find_spec("nftables")
    if spec is None:
        # Only this package is loaded: the folder on sys.path would shadow our own dependencies.
        found = (p for place in _PLACES for p in Path("/usr").glob(f"{place}/nftables/__init__.py"))
        if path := next(found, None):
            spec = importlib.util.spec_from_file_location("nftables", path)
    if spec is None or spec.loader is None:
        raise UnsupportedError(f"the nftables Python bindings are missing; {_INSTALL}")
    module = sys.modules["nftables"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class Library:
    """One libnftables context, tied to the network namespace of the thread that makes it."""

    def __init__(self) -> None:
        try:
            self._nft = _bindings().Nftables()
        except (OSError, AttributeError) as error:
            raise UnsupportedError(f"cannot load libnftables ({error}); {_INSTALL}") from None
        self._nft.set_terse_output(True)
        self._nft.set_numeric_prio_output(True)

    def run(self, lines: Sequence[str], *, check_only: bool = False) -> str:
        """Run the lines as one transaction; return what they print."""
        # Only for a file does nft say which line failed.
        with unnamed_file("nft") as file:
            file.writelines(f"{line}\n".encode() for line in lines)
            file.flush()
            self._nft.set_dry_run(check_only)
            status, output, errors = self._nft.cmd_from_file(f"/proc/self/fd/{file.fileno()}")
        # The context keeps the chains and sets that it has read, which take megabytes, until a
        # command fails. This one is a syntax error. Closing it would wait for an RCU grace period.
        self._nft.cmd("}")
        if status:
            raise ScriptError(errors)
        return str(output)
