"""Regular expressions for the formats of JSON Schema, for strings that are written without quotes.

Each matches only valid strings, and all the usual ones.
"""

_MONTH_AND_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31"
_DATE = f"[0-9]{{4}}-({_MONTH_AND_DAY})"
_HOURS_AND_MINUTES = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOURS_AND_MINUTES}:[0-5][0-9](\.[0-9]+)?(Z|[-+]{_HOURS_AND_MINUTES})"
_DAYS = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_SECONDS = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_LABEL = "[a-zA-Z0-9]([-a-zA-Z0-9]{0,61}[a-zA-Z0-9])?"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL})*"
_WORD = "[-a-zA-Z0-9_+%]+"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"
_URI_CHARS = f"([-a-zA-Z0-9._~!$&'()*+,;=:@/?]|%{_HEX}{{2}})*"


def _groups(max_count: int) -> str:
    """Matches up to `max_count` groups of an IPv6 address."""
    return f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,{max_count - 1}}})?" if max_count else ""


_SHORT_IPV6 = "|".join(f"{_groups(before)}::{_groups(7 - before)}" for before in range(8))

STRING_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P({_DAYS}({_SECONDS})?|{_SECONDS}|[0-9]+W)",
    "email": rf"{_WORD}(\.{_WORD})*@{_LABEL}\.{_HOSTNAME}",
    "hostname": _HOSTNAME,
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": f"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{7}}|{_SHORT_IPV6}",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": f"[a-zA-Z][-a-zA-Z0-9+.]*:{_URI_CHARS}(#{_URI_CHARS})?",
}
