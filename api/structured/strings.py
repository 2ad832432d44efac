"""A schema's keywords for strings as regexes. llguidance enforces them itself only within JSON's quotes."""

from contextlib import suppress
from typing import Any

from heddle.api.structured.patterns import Content, Quoting, escaped_terminal, unanchored
from heddle.core.sampling.grammar import GrammarError

_DAY = r"(0[13578]|1[02])-(0[1-9]|[12]\d|3[01])|(0[469]|11)-(0[1-9]|[12]\d|30)|02-(0[1-9]|1\d|2[0-8])"
_LEAP_YEAR = r"\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00"
_DATE = rf"(\d{{4}}-({_DAY})|({_LEAP_YEAR})-02-29)"
_HOUR_AND_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_HOUR_AND_MINUTE}:[0-5]\d(\.\d+)?([zZ]|[+-]{_HOUR_AND_MINUTE})"
_DURATION_TIME = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_MAILBOX_WORD = "[a-zA-Z0-9!#$%&'*+=?^_`{|}~/-]+"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HEX = "[0-9a-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"
_URI_LETTER = f"([a-zA-Z0-9._~!$&'()*+,;=-]|%{_HEX}{{2}})"
_PATH_LETTER = f"({_URI_LETTER}|[:@])"


def _groups(least: int, most: int) -> str:
    """Of an IPv6 address."""
    return f"({_GROUP}(:{_GROUP}){{{max(least - 1, 0)},{most - 1}}}){'?' * (not least)}" if most else ""


_IPV6 = "|".join([_groups(8, 8), *(f"{_groups(count, count)}::{_groups(0, 7 - count)}" for count in range(8))])
_AUTHORITY = rf"(({_URI_LETTER}|:)*@)?({_URI_LETTER}*|\[({_IPV6})\])(:\d*)?"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_DURATION_TIME})?|{_DURATION_TIME}|\d+W)",
    "email": rf"{_MAILBOX_WORD}(\.{_MAILBOX_WORD})*@{_LABEL}(\.{_LABEL})*",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": _IPV6,
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": (
        f"[a-zA-Z][a-zA-Z0-9+.-]*:(//{_AUTHORITY}(/{_PATH_LETTER}*)*|/?({_PATH_LETTER}+(/{_PATH_LETTER}*)*)?)"
        rf"(\?({_PATH_LETTER}|[/?])*)?(#({_PATH_LETTER}|[/?])*)?"
    ),
}


def content_within(rules: list[dict[str, Any]], quoting: Quoting) -> Content:
    """Each rule is one keyword, which llguidance can enforce in JSON."""
    least = max((rule.get("minLength", 0) for rule in rules), default=0)
    most = min((rule["maxLength"] for rule in rules if "maxLength" in rule), default="")
    patterns = [_FORMATS[rule["format"]] for rule in rules if "format" in rule]
    patterns += [unanchored(rule["pattern"]) for rule in rules if "pattern" in rule]
    if least or most != "" or not patterns:
        patterns.append(f"(?s:.){{{least},{most}}}")
    return Content(" & ".join(escaped_terminal(pattern, "", quoting) for pattern in patterns))


def is_translatable(rule: dict[str, Any]) -> bool:
    with suppress(GrammarError):
        return bool(content_within([rule], Quoting('"')))
    return False
