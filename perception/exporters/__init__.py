"""The formats of `--to`. A format is a module with an `Exporter`, and a line in `registry`."""


def __getattr__(name: str) -> object:  # OLD
    if name != "EXPORTERS":
        raise AttributeError(name)
    from gtpipe.perception.exporters.registry import FORMATS, exporter_named

    return {each: exporter_named(each) for each in FORMATS}
