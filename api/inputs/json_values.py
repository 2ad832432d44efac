"""Counts the values in JSON before it is decoded.

The decoder holds the GIL, so a thread does not spare the event loop its time. That time grows with the values, and so
does the memory.
"""

MAX_VALUES = 2**20
HEAVY = 6  # what an object, an array or a key counts as
SCAN_BYTES = 2**18  # at a time, so that the GIL is let go in between

TOO_MANY = f"more than {MAX_VALUES:,} JSON values, counting each object, array and key as {HEAVY}"


def has_too_many_values(*documents: bytes) -> bool:
    """In all of them together."""
    return HEAVY * sum(map(len, documents)) > MAX_VALUES and sum(map(count_values, documents)) > MAX_VALUES


def count_values(data: bytes) -> int:
    """By the punctuation outside strings. It stops once it is beyond the limit."""
    count = 1
    start = 0
    in_string = False
    while start < len(data) and count <= MAX_VALUES:
        piece = data[start : start + SCAN_BYTES].replace(b"\\\\", b"")
        start += SCAN_BYTES + piece.endswith(b"\\")  # past the character that it escapes
        parts = piece.replace(b'\\"', b"").split(b'"')
        outside = b"".join(parts[in_string::2])
        in_string ^= len(parts) % 2 == 0
        count += outside.count(b",") + HEAVY * sum(map(outside.count, b"[{:"))
    return count
