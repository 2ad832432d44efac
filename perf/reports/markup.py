"""Builds HTML and SVG as trees, so that whatever a user or a server wrote stays text."""

from xml.etree.ElementTree import Element


def tag(name: str, content: str | list[Element] = "", /, **attributes: str | float) -> Element:
    """An underscore in an attribute's name stands for a hyphen."""
    spelled = {key: f"{value:.1f}" if isinstance(value, float) else str(value) for key, value in attributes.items()}
    element = Element(name, {key.replace("_", "-"): value for key, value in spelled.items()})
    if isinstance(content, str):
        # XML forbids some of the characters that are not printable.
        element.text = "".join(letter if letter.isprintable() else " " for letter in content)
    else:
        element.extend(content)
    return element
