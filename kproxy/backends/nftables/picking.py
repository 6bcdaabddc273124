"""The chains that send a new connection to one of a pool's endpoints.

With ClientIP affinity that takes two lookups: the client, or else a slot, gives a token, and the
token gives the endpoint if it is still in the pool. A rule cannot use one map's value as another's
key, so the token passes through the packet's priority, which `after_nat` then restores.
"""

from collections.abc import Mapping
from functools import lru_cache
from hashlib import blake2b
from typing import NamedTuple

from kproxy.backends.nftables import after_nat
from kproxy.backends.nftables import layout as nft
from kproxy.backends.nftables.layout import Layout, constant
from kproxy.backends.nftables.pools import SharedPool
from kproxy.core.net import Family
from kproxy.core.plan import Algorithm
from kproxy.netfilter.nft.objects import NUMBER, Argument, Chain, Set

# Nodes must agree on this across releases, or a client would move when its node is upgraded.
_HASH_SEED = 0x6B70
# A counter of turns gets this far only if the daemon is gone. The list is then taken once more.
_TURNS = 1_000_000
# A shared pool draws from a few more numbers than it has slots, so that most changes to its size
# leave its chain alone. A draw then misses at most one time in eight, and is repeated.
_SIGNIFICANT_BITS, _DRAWS = 4, 8


class Choice(NamedTuple):
    """How a chain chooses among a pool's slots."""

    algorithm: Algorithm
    size: int
    # The turns of least connections go ahead of the rotation.
    takes_turns: bool
    # A chain to jump to first, if any.
    clients: str
    # The kernel counts for each rule, so a rotation needs a chain for each frontend.
    owner: bytes


class _Form(NamedTuple):
    """What the text of a picking chain depends on."""

    layout: Layout
    # The start of a slot's key, and of a turn's.
    key: str
    turn_key: str
    dnat: str
    algorithm: Algorithm
    draws: int
    takes_turns: bool
    jumps: bool
    affinity_seconds: int = 0
    # The kernel leaves a hash's offset of 0 out of what it lists, so a template must as well.
    starts_later: bool = False


def named(
    kind: str,
    template: tuple[str, ...],
    sets: tuple[Set, ...],
    arguments: Mapping[str, Argument] = {},
    owner: bytes = b"",
) -> Chain:
    """A chain that is named after its contents, and after its `owner` if it must not be shared."""
    contents = "\n".join((repr(arguments), *template)).encode() + owner
    name = f"{kind}-{blake2b(contents, digest_size=8).hexdigest()}"
    return Chain(name, template, sets=sets, arguments=arguments)


@lru_cache(maxsize=256)
def among_own(layout: Layout, where: Set, ports: int, first: int, choice: Choice) -> Chain:
    """Picks from the slots of the packet's own frontend. `ports` is a range's number, or 0."""
    fields = [field.expression for field in where.key[:-1]]
    key = " . ".join((fields[0], constant("%(ports)s")) if ports else fields)
    dnat = "dnat to" if ports else f"dnat {layout.ip} to"
    draws, jumps = int(choice.size > 1), bool(choice.clients)
    form = _Form(
        *(layout, key, key, dnat, choice.algorithm, draws, choice.takes_turns, jumps),
        starts_later=first > 0,
    )
    return _chain(form, choice, {"slots": where}, first=first, ports=ports, size=choice.size)


def among_shared(
    layout: Layout, pool: SharedPool, pool_id: bytes, port_id: bytes, turn_id: bytes, choice: Choice
) -> Chain:
    """Picks from the slots that are stored under a pool's ID."""
    port, numbers = pool.port, choice.size
    draws, step = int(numbers > 1), 1 << max(numbers.bit_length() - _SIGNIFICANT_BITS, 0)
    if choice.algorithm is Algorithm.RANDOM and step > 1:
        draws, numbers = _DRAWS, -(-numbers // step) * step
    # nft names the family only where the map gives a port as well, and then needs the protocol.
    dnat = "dnat to" if port.last_port else f"meta l4proto {port.protocol} dnat {layout.ip} to"
    form = _Form(
        *(layout, _key("pool"), _key("turn"), dnat, choice.algorithm, draws),
        *(choice.takes_turns, bool(choice.clients), port.affinity_seconds),
    )
    maps, ids = {"slots": pool.slots_map}, _numbers("pool", pool_id) | _numbers("turn", turn_id)
    if pool.tokens_map:
        maps |= {"tokens": pool.tokens_map, "remembered": layout.sticky_clients(port_id)}
        ids |= _numbers("port", layout.client_suffix(port_id))
    return _chain(form, choice, maps, size=numbers, **ids)


def _chain(form: _Form, choice: Choice, maps: dict[str, Set], **numbers: Argument) -> Chain:
    if form.takes_turns:
        maps["turns"] = form.layout.turns(maps["slots"])
    arguments: dict[str, Argument] = {role: where.name for role, where in maps.items()}
    arguments |= numbers | ({"clients": choice.clients} if form.jumps else {})
    sets = (*maps.values(), *[form.layout.priorities] * bool(form.affinity_seconds))
    return named("pick", _template(form), sets, arguments, choice.owner)


@lru_cache(maxsize=256)
def _template(form: _Form) -> tuple[str, ...]:
    offset = " offset %(first)s" * form.starts_later

    def slot(number: str) -> str:
        return f"{form.key} . {number}{offset} map @%(slots)s"

    turn = f"{form.turn_key} . numgen inc mod {_TURNS}{offset} map @%(turns)s"
    turns, draws = [turn] * form.takes_turns, [slot(_number(form.layout, form.algorithm))]
    # A packet that races with a commit can pick from the old size. The first slot is always there.
    first = slot("numgen random mod 1")
    if form.affinity_seconds:
        rules = _sticky_rules(form, turns, [first, *draws * form.draws])
    else:
        rules = [f"{form.dnat} {lookup}" for lookup in (*turns, *draws * form.draws, first)]
    return (*["jump %(clients)s"] * form.jumps, *rules)


def _sticky_rules(form: _Form, turns: list[str], slots: list[str]) -> list[str]:
    is_ipv4 = form.layout.family is Family.IPV4
    client = f"ip saddr . {_key('port')}" if is_ipv4 else "ip6 saddr"
    timeout = _duration(form.affinity_seconds)
    remember = f"update @%(remembered)s {{ {client} timeout {timeout} : meta priority }}"
    send = f"{form.dnat} {form.key} . meta priority map @%(tokens)s"
    return [
        after_nat.save_priority(form.layout),
        f"meta priority set {client} map @%(remembered)s {remember} {send}",
        # The client's endpoint has left, if it had one. `update` would not replace its token.
        f"delete @%(remembered)s {{ {client} : meta priority }}",
        *(f"meta priority set {turn} {remember} {send}" for turn in turns),
        # The last slot that exists counts.
        *(f"meta priority set {slot}" for slot in slots),
        # These are two rules, so that a client is served even while the map is full.
        remember,
        send,
    ]


def _number(layout: Layout, algorithm: Algorithm) -> str:
    """An expression for a number below the size."""
    if algorithm is Algorithm.CONSISTENT_HASH:
        return f"jhash {layout.ip} saddr mod %(size)s seed {_HASH_SEED:#x}"
    return f"numgen {'inc' if algorithm.rotates else 'random'} mod %(size)s"


@lru_cache
def _key(name: str) -> str:
    return f"{constant(f'%({name}0)s')} . {constant(f'%({name}1)s')}"


def _numbers(name: str, identifier: bytes) -> dict[str, Argument]:
    numbers = NUMBER.iter_unpack(identifier[: nft.POOL_ID_SIZE])
    return {f"{name}{index}": number for index, (number,) in enumerate(numbers)}


def _duration(seconds: int) -> str:
    text = ""
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60), ("s", 1)):
        count, seconds = divmod(seconds, length)
        text += f"{count}{unit}" if count else ""
    return text
