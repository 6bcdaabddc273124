"""The values of all options: those that the user set, and the defaults of the rest."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from kproxy.config.options import OPTIONS, Option
from kproxy.config.settings import IPVS, Mode
from kproxy.errors import KproxyError


class Given(NamedTuple):
    """A value that the user set, and where."""

    # The value as the config file would hold it. It is validated only if it is used.
    value: Any
    # How messages name it: "--cluster-cidr", or "config.conf:9: clusterCIDR".
    origin: str


class Values:
    """Every option's value, by its key: its field, or `--flag` if it has none."""

    def __init__(self, options: Iterable[Option] = OPTIONS) -> None:
        self.options = {option.key: option for option in options}
        self.given: dict[str, Given] = {}

    def __getitem__(self, key: str) -> Any:
        return self.options[key].type.parse(self.written(key))

    def written(self, key: str) -> Any:
        """The value in the file's form. An invalid one raises `KproxyError`."""
        option, given = self.options[key], self.given.get(key)
        if given is None:
            return option.default
        if problem := option.type.problem(given.origin, given.value):
            raise KproxyError(problem)
        return option.type.normalize(given.value)

    def is_default(self, key: str) -> bool:
        return bool(self.written(key) == self.options[key].default)

    def overrides(self, option: Option, given: Given) -> bool:
        """Whether an ignored value differs from both the default and the value in force."""
        same = (option.default, self.written(option.key))
        invalid = option.type.problem(given.origin, given.value)
        return bool(invalid) or option.type.normalize(given.value) not in same

    @property
    def is_ipvs(self) -> bool:
        return bool(self["mode"] == IPVS)

    @property
    def mode(self) -> Mode | None:
        """The back end that the user named. The mode ipvs names none."""
        return None if self.is_ipvs else self["mode"]

    @property
    def section(self) -> Mode:
        """The section of the file that applies. kube-proxy reads iptables in any other mode."""
        return self.mode or Mode.IPTABLES
