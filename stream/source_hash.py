"""Keys for compile caches: a hash of a module's source and of all the source that it imports."""

import hashlib
import re
from functools import cache
from pathlib import Path

_ROOT = Path(__file__).parent.parent
#: The package imports its own modules in this form alone, which a test enforces.
_IMPORT = re.compile(rb"^\s*from (stream[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


@cache
def hash_sources(*module_names: str) -> str:
    """Return a digest of the named modules and of the package's modules that they import."""
    sources: dict[str, bytes] = {}
    pending = list(module_names)
    while pending:
        name = pending.pop()
        if name not in sources:
            sources[name], imported_names = _read_module(name)
            pending += imported_names
    digest = hashlib.sha256()
    for name in sorted(sources):
        digest.update(sources[name])
    return digest.hexdigest()[:16]


@cache
def _read_module(name: str) -> tuple[bytes, list[str]]:
    """Return the source of module `name` (empty if it is no module) and the names it imports."""
    stem = _ROOT.joinpath(*name.split("."))
    paths = (stem.with_suffix(".py"), stem / "__init__.py")
    source = next((path.read_bytes() for path in paths if path.is_file()), b"")
    names = []
    for package, members in _IMPORT.findall(source):
        names += [package, *(b"%s.%s" % (package, each) for each in re.findall(rb"\w+", members))]
    return source, [name.decode() for name in names]
