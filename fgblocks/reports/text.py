"""Names that a page or a picture can hold."""

import re

# Control characters, and the surrogates that stand for a file name's bytes that are not UTF-8.
_UNWRITABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f\ud800-\udfff]")


def spelled_out(text: str) -> str:
    """Escapes take their place, so that two names that differ in one do not look the same."""
    return _UNWRITABLE.sub(lambda match: ascii(match[0])[1:-1], text)
