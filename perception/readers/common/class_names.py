"""The names of classes, as people type them into their files."""

import unicodedata


def class_name(typed: str) -> str:
    """A class's name without the spaces around it, and with its accents composed, so that merges match it."""
    return unicodedata.normalize("NFC", typed).strip()
