"""Cluster DNS: the A records of Services and of their Pods. No other name exists."""

import socket
import struct

from tests.support.network import HUB

DOMAIN = "cluster.local"
_HEADER_SIZE = 12
_TYPE_A = 1
_ANSWER, _NO_SUCH_NAME = 0x8580, 0x8583
_NAME_IN_QUESTION = 0xC000 | _HEADER_SIZE


def resolv_conf(namespace):
    return f"nameserver {HUB}\nsearch {namespace}.svc.{DOMAIN} svc.{DOMAIN} {DOMAIN}\noptions ndots:5\n"


def serve_names(services):
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind((HUB, 53))
        while True:
            query, sender = server.recvfrom(4096)
            server.sendto(_answer(query, services), sender)


def _answer(query, services):
    labels, at = [], _HEADER_SIZE
    while length := query[at]:
        labels.append(query[at + 1 : at + 1 + length].decode().lower())
        at += 1 + length
    (kind,) = struct.unpack_from("!H", query, at + 1)
    in_cluster = labels[-3:] == ["svc", *DOMAIN.split(".")] and len(labels) in (5, 6)
    addresses = services.addresses(*reversed(labels[:-3])) if in_cluster else []
    records = [
        struct.pack("!HHHIH4s", _NAME_IN_QUESTION, _TYPE_A, 1, 0, 4, socket.inet_aton(address))
        for address in (addresses if kind == _TYPE_A else [])
    ]
    header = query[:2] + struct.pack("!5H", _ANSWER if addresses else _NO_SUCH_NAME, 1, len(records), 0, 0)
    return header + query[_HEADER_SIZE : at + 5] + b"".join(records)
