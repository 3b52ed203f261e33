"""A source as the commands see it, for tests that look at its warnings, notes or provenance."""

from gtpipe.perception.dataset import find_sources


def open_source(src, **options):
    return find_sources(src).open(**options).source
