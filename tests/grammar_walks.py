"""Holds texts against the right side of a Lark rule, byte by byte."""

import numpy as np

from heddle.core.sampling.grammar import byte_token_table

END = 255


def matcher_of(rule):
    return byte_token_table().compile(f"start: {rule}").matcher


def accepts(matcher, text):
    matcher = matcher.deep_copy()
    data = list(text.encode())
    return matcher.try_consume_tokens(data) == len(data) and matcher.is_accepting()


def walk(matcher, chance, limit=600):
    """A random text that the grammar allows, or None if it grows past the limit. No mask on the way may be empty."""
    matcher = matcher.deep_copy()
    text = bytearray()
    while len(text) < limit:
        allowed = np.flatnonzero(np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little"))
        assert not matcher.is_error(), (bytes(text), matcher.get_error())
        if allowed[-1] == END:
            return text.decode()
        weights = [30 if byte in b'"]},\\n=' else 0.1 if byte > 127 else 1 for byte in allowed.tolist()]
        text += bytes(chance.choices(allowed.tolist(), weights))
        matcher.consume_token(text[-1])
    return None
