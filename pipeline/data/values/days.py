"""Days since 1970 are converted to and from dates here, for any year, and for ints or arrays."""

from typing import Any

DAY = 86_400
"""A day has this many seconds."""


def days_of(year: Any, month: Any, day: Any) -> Any:
    """Return the days from 1970 to a Gregorian date. Month 13 is the next year's January."""
    year = year - (month <= 2)
    leap_days = year // 4 - year // 100 + year // 400
    return 365 * year + leap_days + (153 * ((month + 9) % 12) + 2) // 5 + day - 719_469


def date_of(days: int) -> tuple[int, int, int]:
    """Return the year, month and day that lie so many days after the start of 1970."""
    era, day = divmod(days + 719_468, 146_097)
    year = (day - day // 1460 + day // 36_524 - day // 146_096) // 365
    day -= 365 * year + year // 4 - year // 100
    from_march = (5 * day + 2) // 153
    month = (from_march + 2) % 12 + 1
    return 400 * era + year + (month <= 2), month, day - (153 * from_march + 2) // 5 + 1


def weekday_of(days: Any) -> Any:
    """Return 1 for a Monday, and 7 for a Sunday."""
    return (days + 3) % 7 + 1
