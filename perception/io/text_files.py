"""Reading the text, YAML and XML files that people edit. No loader runs code, or reads another file."""

import json
from typing import Any
from xml.etree import ElementTree

import yaml

from gtpipe.perception.io.limits import MAX_TEXT_BYTES
from gtpipe.perception.io.locations import size_of
from gtpipe.perception.io.source_files import Damage, read_bytes
from gtpipe.perception.model.location import Location


def read_text(path: Location, limit: int = MAX_TEXT_BYTES) -> str:
    """Read a file of UTF-8 or UTF-16, which may be empty."""
    content = read_bytes(path, limit) if size_of(path) else b""
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise Damage(f"line {line} is not UTF-8 text, so save the file as UTF-8") from None


def parse_yaml(text: str) -> Any:
    """Parse YAML into strings, lists and dicts alone, so that a class called `no` or `007` stays as it is written."""
    try:
        return yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise Damage(f"it is not valid YAML ({' '.join(str(error).split()):.200})") from None
    except RecursionError:
        raise Damage("it nests lists too deeply") from None


class _WithoutDoctype(ElementTree.TreeBuilder):
    def doctype(self, name: str, public_id: str, system: str) -> None:
        raise Damage("it has a DOCTYPE, whose entities could expand without bound or name other files")


def read_xml(path: Location) -> ElementTree.Element:
    """Parse an XML file, and return its root."""
    parser = ElementTree.XMLParser(target=_WithoutDoctype())
    try:
        return ElementTree.fromstring(read_bytes(path, MAX_TEXT_BYTES).lstrip(), parser)
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise Damage(f"it is not valid XML in UTF-8 or in the encoding that it states ({error})") from None
