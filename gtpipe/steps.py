"""Every built-in step as a class: `Resize(width=512)` is `{"use": "resize", "width": 512}`.

They are the steps' own declarations. `make docs` writes their types, for mypy and editors, into steps.pyi.
"""

from gtpipe.errors import suggest
from gtpipe.pipelines.steps.declaration import Step, public_classes

_CLASSES = {"Step": Step, **public_classes()}
__all__ = sorted(_CLASSES)


def __getattr__(name: str) -> type[Step]:
    if name not in _CLASSES:
        raise AttributeError(f"gtpipe.steps has no step '{name}'. {suggest(name, _CLASSES)}")
    return _CLASSES[name]


def __dir__() -> list[str]:
    return __all__
