"""The command line's spelling of options.

The library's messages name an option as a Python keyword in backticks, with a literal or with no value:
`to='bop'`, `overwrite=True`, `classes=`. The command line rewrites these as it prints them.
"""

import ast
import inspect
import re

from gtpipe.pipelines.inspect.evaluation.options import ScoringOptions
from gtpipe.pipelines.writing.options import ProcessOptions

REPEATED = {"pick": "--pick", "tensors": "--tensor", "kinds": "--kind", "rename": "--rename"}
"""The flags that are given once for each value, by their keyword."""

_KEYWORDS = *inspect.signature(ProcessOptions).parameters, *inspect.signature(ScoringOptions).parameters
_KEYWORD = re.compile(rf"`({'|'.join(_KEYWORDS)})=([^`]*)`")


def flag_for(keyword: str) -> str:
    """Return the flag that stands for a keyword of the Python functions."""
    return REPEATED.get(keyword, f"--{keyword.replace('_', '-')}")


def with_flags(message: str) -> str:
    """Rewrite the keywords that a message names as they are typed in a shell."""
    return _KEYWORD.sub(_as_typed, message)


def _as_typed(match: re.Match[str]) -> str:
    flag = flag_for(match[1])
    try:
        value = ast.literal_eval(match[2] or "True")
    except (SyntaxError, ValueError):  # a name in the data that only looks like an option
        return match[0]
    if value is True:
        return flag
    text = ",".join(f"{key}={each}" for key, each in value.items()) if isinstance(value, dict) else str(value)
    return f"{flag} {text}" if re.fullmatch(r"[\w.,:=/@+-]+", text) else f'{flag} "{text}"'
