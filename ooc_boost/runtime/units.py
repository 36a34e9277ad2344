"""Formatting rates and durations for reports."""


def format_rate(bytes_per_second: float) -> str:
    """Return the rate in decimal megabytes, the unit of disk specifications and of `--read-limit 100MB`."""
    megabytes = bytes_per_second / 1e6
    return f"{megabytes:,.0f} MB/s" if megabytes >= 10 else f"{megabytes:.2g} MB/s"


def format_seconds(seconds: float) -> str:
    if seconds >= 1 or seconds == 0:
        return f"{seconds:,.0f} s" if seconds >= 100 else f"{seconds:.3g} s"
    return f"{seconds * 1e3:.3g} ms"
