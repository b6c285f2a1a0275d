"""Decides which hosts and addresses the router may fetch from."""

import json
import re
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address
from typing import Self

from yarl import URL

from pdserve.common.errors import UserError

Address = IPv4Address | IPv6Address

_NAT64 = IPv6Network("64:ff9b::/96")
_GLOBAL_UNICAST = IPv6Network("2000::/3")
# Some or all releases of Python take these for global.
_NOT_PUBLIC = (
    IPv4Network("168.63.129.16/32"),  # Azure's hosts serve their virtual machines here.
    IPv4Network("192.0.0.0/24"),  # Protocols' own addresses, one of which is a metadata service.
    IPv4Network("192.88.99.0/24"),  # The relays of 6to4.
    IPv6Network("2001::/23"),  # Protocols' own addresses, with Teredo's tunnels.
    IPv6Network("3fff::/20"),  # Documentation.
)
_HOST_NAME = re.compile(r"[a-z0-9_-]+(\.[a-z0-9_-]+)*")


def is_public(address: Address) -> bool:
    """An IPv6 address that leads to an IPv4 address is judged as that one."""
    if isinstance(address, IPv6Address):
        if address in _NAT64:
            return is_public(IPv4Address(address.packed[-4:]))
        if inner := address.ipv4_mapped or address.sixtofour:
            return is_public(inner)
        if address not in _GLOBAL_UNICAST or address.scope_id:
            return False
    return address.is_global and not address.is_multicast and not any(address in block for block in _NOT_PUBLIC)


def parse_address(host: str) -> Address | None:
    """Returns None for a name, and for any spelling of an address but the usual one."""
    try:
        return ip_address(host)
    except ValueError:
        return None


def host_of(url: URL) -> str:
    """Returns the URL's host in one spelling: ASCII, in lower case, and without a final dot."""
    return (url.raw_host or "").lower().removesuffix(".")


def is_host_name(host: str) -> bool:
    """Resolvers take 2130706433, 0x7f.1 and 0177.0.0.1 for addresses, and no domain's last label is such a number."""
    last_label = host.rpartition(".")[2]
    return bool(_HOST_NAME.fullmatch(host)) and not re.fullmatch(r"\d+|0x[0-9a-f]*", last_label)


@dataclass(frozen=True)
class AllowedHosts:
    """The value of --allowed-media-domains. The default allows any host that has public addresses."""

    # A host that the operator has named may have any address. A port of None stands for every port.
    named: frozenset[tuple[str, int | None]] = frozenset()
    # Others may control the names under a wildcard, so those must have public addresses. All names end with "".
    public_suffixes: tuple[str, ...] = ("",)

    @classmethod
    def parse(cls, setting: str | None) -> Self:
        if setting is None:
            return cls()
        named = set()
        suffixes = []
        for entry in _entries(setting):
            if entry == "*":
                suffixes.append("")
            elif entry.startswith("*.") and is_host_name(entry[2:]):
                suffixes.append(entry[1:])
            elif entry != "none":
                named.add(_host_and_port(entry))
        return cls(named=frozenset(named), public_suffixes=tuple(suffixes))

    def names(self, url: URL) -> bool:
        return not self.named.isdisjoint({(host_of(url), None), (host_of(url), url.port)})

    def allows(self, url: URL) -> bool:
        return self.names(url) or host_of(url).endswith(self.public_suffixes)


def _entries(setting: str) -> list[str]:
    """The entries have commas or spaces between them, or are a JSON list."""
    try:
        listed = json.loads(setting)
    except ValueError:
        listed = None
    text = ",".join(map(str, listed)) if isinstance(listed, list) else setting
    return text.lower().replace(",", " ").split()


def _host_and_port(entry: str) -> tuple[str, int | None]:
    error = UserError(
        f"--allowed-media-domains: {entry!r} is not a host; give ones such as example.com, *.example.com or minio:9000"
    )
    try:
        url = URL(f"//[{entry}]" if isinstance(parse_address(entry), IPv6Address) else f"//{entry}")
    except ValueError:
        raise error from None
    host = host_of(url)
    if any(mark in entry for mark in "/@?#") or not (parse_address(host) or is_host_name(host)):
        raise error
    return host, url.explicit_port
