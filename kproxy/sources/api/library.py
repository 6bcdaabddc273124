"""The parts of kubernetes_asyncio that kproxy uses, imported without its generated models.

Importing any of the library runs its `__init__`, which loads a class for every API type: more
memory than the rest of kproxy needs at rest. The library does not support leaving them out, so its
version is pinned.
"""

import importlib
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_PACKAGE = "kubernetes_asyncio"


@contextmanager
def _empty_packages() -> Iterator[None]:
    """Stand empty packages in for the heavy ones, and leave no trace for a later import."""
    if _PACKAGE in sys.modules:
        yield
        return
    try:
        for name in (_PACKAGE, f"{_PACKAGE}.client"):
            spec = importlib.util.find_spec(name)
            if spec is None:
                raise ModuleNotFoundError(f"No module named {name!r}", name=name)
            sys.modules[name] = importlib.util.module_from_spec(spec)
        # The config modules import these two names, for functions that kproxy does not call.
        vars(sys.modules[f"{_PACKAGE}.client"]).update(ApiClient=object, Configuration=object)
        yield
    finally:
        for name in list(sys.modules):
            if name.partition(".")[0] == _PACKAGE:
                del sys.modules[name]


with _empty_packages():
    _config = importlib.import_module(f"{_PACKAGE}.config")
    RESTClientObject = importlib.import_module(f"{_PACKAGE}.client.rest").RESTClientObject

ConfigException = _config.ConfigException
InClusterConfigLoader = _config.incluster_config.InClusterConfigLoader
KubeConfigLoader = _config.kube_config.KubeConfigLoader


class Configuration:
    """What the loaders fill in. The library's own class would import urllib3 and never use it."""

    def __init__(self) -> None:
        self.api_key: dict[str, str] = {}
