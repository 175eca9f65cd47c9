"""Timestamps with a UTC offset or a time zone, and their conversion to a column's local clock.

A column's time zone is an IANA name such as "Europe/Vienna", or a UTC offset such as "+02:00" if
the table names no zone. An offset does not say when daylight saving time starts, so in that case
each timestamp keeps its own offset.
"""

import re
from collections.abc import Sequence
from datetime import UTC, date, datetime, timedelta, timezone
from typing import NamedTuple
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np

# These patterns are also run by DuckDB.
UTC_SUFFIX, OFFSET_SUFFIX = "Z|UTC|GMT", r"[-+]\d\d(?::?\d\d)?"
ISO_DATE = re.compile(
    r"(\d{4})-(\d\d?)-(\d\d?)"
    rf"(?:[T ](\d\d?):(\d\d)(?::(\d\d)(?:\.(\d+))?)? ?({UTC_SUFFIX}|{OFFSET_SUFFIX})?)?",
    re.ASCII,
)
NOT_A_TIME = np.datetime64("NaT", "us")
MAX_CLOCK_CHANGE = np.timedelta64(1, "h")
_OFFSET = re.compile(r"(?:UTC)?([-+])(\d\d):?(\d\d)?")


class Timestamps(NamedTuple):
    """A column of times, as two `datetime64[us]` arrays of one shape.

    Attributes:
        utc: The time in UTC; NaT for a naive time.
        local: The time on the local clock; NaT for a time that is given in UTC alone.
        time_zone: The IANA name that the column's type has, if any.
    """

    utc: np.ndarray
    local: np.ndarray
    time_zone: str | None = None

    @staticmethod
    def from_utc(utc: np.ndarray, time_zone: str) -> Timestamps:
        """From the values and the time zone of a zone-aware column type."""
        if time_zone.upper() in ("UTC", "ETC/UTC"):
            return Timestamps(utc, np.full(utc.shape, NOT_A_TIME))
        if (offset := _parse_offset(time_zone)) is not None:
            return Timestamps(utc, utc + offset)
        return Timestamps(utc, _convert_to_zone(utc, time_zone), time_zone)

    @staticmethod
    def from_datetimes(values: Sequence[date | None]) -> Timestamps:
        """From naive or aware Python objects, with None for a missing value."""
        zones = [getattr(value, "tzinfo", None) for value in values]
        pairs = list(zip(values, zones, strict=True))
        naive = [v.replace(tzinfo=None) if isinstance(v, datetime) else v for v in values]
        local = np.array(naive, "M8[us]")
        offsets = np.array([zone and zone.utcoffset(value) for value, zone in pairs], "m8[us]")
        is_utc = np.array([str(zone) == "UTC" for zone in zones], bool)
        names = {getattr(zone, "key", None) for zone in zones if zone}
        time_zone = names.pop() if len(names) == 1 else None
        return Timestamps(local - offsets, np.where(is_utc, NOT_A_TIME, local), time_zone)

    def infer_time_zone(self) -> str:
        """The type's zone, or else the latest UTC offset. Naive times count as "+00:00"."""
        if self.time_zone:
            return self.time_zone
        offsets = self.local - self.utc
        has_offset = ~np.isnat(offsets)
        if not has_offset.any():
            return "+00:00" if np.isnat(self.utc).all() else "UTC"
        minutes = offsets[has_offset] // np.timedelta64(1, "m")
        latest = int(minutes[self.utc[has_offset].argmax()]) if minutes.all() else 0
        return f"{'-' if latest < 0 else '+'}{abs(latest) // 60:02}:{abs(latest) % 60:02}"

    def to_local(self, time_zone: str) -> np.ndarray:
        """Naive times on the clock of `time_zone`. A naive time is on that clock already."""
        offset = _parse_offset(time_zone)
        if offset is None:
            return np.where(np.isnat(self.utc), self.local, _convert_to_zone(self.utc, time_zone))
        # Many writers spell UTC as +00:00, which is a local offset only near Greenwich.
        is_utc = np.isnat(self.local) | (self.local == self.utc) & (abs(offset) > MAX_CLOCK_CHANGE)
        return np.where(is_utc, self.utc + offset, self.local)


def parse_iso_date(text: str) -> datetime | None:
    """The naive or aware time that `text` gives in ISO 8601, or None if it is invalid."""
    if not (match := ISO_DATE.fullmatch(text)):
        return None
    *fields, fraction, suffix = match.groups("")
    year, month, day, hour, minute, second = (int(field or 0) for field in fields)
    try:
        is_day_end = (hour, minute, second) == (24, 0, 0)
        microsecond = int(fraction[:6].ljust(6, "0"))
        time = datetime(year, month, day, 0 if is_day_end else hour, minute, second, microsecond)
        time += timedelta(days=is_day_end)
        if (offset := _parse_offset(suffix)) is not None:
            # The name distinguishes +00:00 from UTC.
            return time.replace(tzinfo=timezone(offset.item(), suffix))
    except ValueError, OverflowError:
        return None
    return time.replace(tzinfo=UTC) if suffix else time


def load_time_zone(name: str) -> ZoneInfo:
    """The time zone with the IANA name `name`."""
    try:
        return ZoneInfo(name)
    except ZoneInfoNotFoundError, ValueError, OSError:
        raise ValueError(
            f"Unknown time zone {name!r}. Use an IANA name such as 'Europe/Vienna'."
        ) from None


def _parse_offset(text: str) -> np.timedelta64 | None:
    if not (match := _OFFSET.fullmatch(text)):
        return None
    sign, hours, minutes = match.groups("0")
    return np.timedelta64(int(f"{sign}1") * (60 * int(hours) + int(minutes)), "m")


def _convert_to_zone(utc: np.ndarray, name: str) -> np.ndarray:
    if name == "UTC":
        return utc
    zone = load_time_zone(name)
    # Offsets change on a quarter of an hour, so one lookup serves all the times within one.
    starts, index = np.unique(utc.astype("M8[15m]"), return_inverse=True)
    # Sentinels such as 9999-12-31 would overflow `datetime`.
    starts = starts.astype("M8[us]").clip(np.datetime64("0002"), np.datetime64("9999"))
    offsets = [t and t.replace(tzinfo=UTC).astimezone(zone).utcoffset() for t in starts.tolist()]
    return utc + np.array(offsets, "m8[us]")[index]
