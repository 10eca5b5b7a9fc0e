"""The name of a time zone gives a wall clock's offset from UTC, in seconds."""

import zoneinfo
from datetime import datetime, timedelta
from functools import cache

_HOURS = {
    **{"utc": 0, "gmt": 0, "est": -5, "edt": -4, "cst": -6, "cdt": -5, "mst": -7, "mdt": -6},
    **{"pst": -8, "pdt": -7, "cet": 1, "cest": 2, "eet": 2, "eest": 3, "wet": 0, "west": 1},
    **{"bst": 1, "msk": 3, "jst": 9, "kst": 9, "sgt": 8, "hkt": 8, "aest": 10, "aedt": 11},
}
_REGIONS = {
    **{"act": "Australia/Darwin", "aet": "Australia/Sydney", "agt": "America/Buenos_Aires"},
    **{"art": "Africa/Cairo", "ast": "America/Anchorage", "bet": "America/Sao_Paulo"},
    **{"bst": "Asia/Dhaka", "cat": "Africa/Maputo", "cnt": "America/St_Johns"},
    **{"cst": "America/Chicago", "ctt": "Asia/Shanghai", "eat": "Africa/Nairobi"},
    **{"ect": "Europe/Paris", "iet": "America/Indianapolis", "ist": "Asia/Kolkata"},
    **{"jst": "Asia/Tokyo", "mit": "Pacific/Apia", "net": "Asia/Yerevan"},
    **{"nst": "Pacific/Auckland", "plt": "Asia/Karachi", "pnt": "America/Phoenix"},
    **{"prt": "America/Puerto_Rico", "pst": "America/Los_Angeles"},
    **{"sst": "Pacific/Guadalcanal", "vst": "Asia/Ho_Chi_Minh"},
}
"""Encoders of version 1 read these abbreviations as ICU does: as regions, with summer time."""


def fixed_offset(name: str, version: int) -> int | None:
    """Return the offset of a zone that has the same one at all times."""
    name = name.lower()
    is_fixed = name in (_HOURS if version > 1 else ("utc", "gmt"))
    return 3600 * _HOURS[name] if is_fixed else None


def offset(name: str, wall_clock: int, version: int) -> int | None:
    """Return the offset, or None for an unknown zone. An hour that comes twice is the later one."""
    if (fixed := fixed_offset(name, version)) is not None:
        return fixed
    key = (_REGIONS.get(name.lower()) if version == 1 else None) or _keys().get(name.lower())
    if key is None:
        return None
    zone = zoneinfo.ZoneInfo(key)
    moment = datetime(1970, 1, 1) + timedelta(seconds=min(max(wall_clock, -6e10), 2.5e11))
    offsets = (zone.utcoffset(moment.replace(fold=fold)) or timedelta() for fold in (0, 1))
    return int(min(offsets).total_seconds())


@cache
def _keys() -> dict[str, str]:
    """Only a listed name is opened, since a zone's key is a path."""
    return {key.lower(): key for key in zoneinfo.available_timezones() - {"localtime"}}
