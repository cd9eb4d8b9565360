"""The files of a user's package that their model class needs. The others may hold secrets."""

import ast
import hashlib
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.util import resolve_name
from itertools import accumulate
from pathlib import Path
from types import ModuleType

from gpan.catalog.plugins import source_of
from gpan.core.version import PACKAGE

_NOT_ON_IMPORT = ("TYPE_CHECKING", "typing.TYPE_CHECKING", "__name__ == '__main__'")


def needed_files(model: type) -> dict[str, Path]:
    """The class's module, and those of its package that import statements lead to from there.

    The keys are paths that start with the package's name. An `__init__.py` counts only if a name is taken
    from it, since it often imports the whole application.
    """
    source = source_of(model)
    if not source or source == PACKAGE.resolve():
        return {}
    found: dict[str, Path] = {}
    waiting = [model.__module__]
    while waiting:
        module = waiting.pop()
        file = _file_of(module, source)
        if file and (name := file.relative_to(source.parent).as_posix()) not in found:
            found[name] = file
            package = module if file.name == "__init__.py" else module.rpartition(".")[0]
            waiting += _imports(ast.parse(file.read_bytes()), package, source)
    return dict(sorted(found.items()))


def digest_on_disk(model: type) -> str | None:
    """A fingerprint of the `needed_files`, without their comments and layout. None if there are none."""
    code = [ast.unparse(ast.parse(file.read_bytes())) for file in needed_files(model).values()]
    return hashlib.sha256("\0".join(code).encode()).hexdigest()[:16] if code else None


@cache
def running_digest(model: type) -> str | None:
    """That of the code which this process runs, provided that it is first asked for just after the import."""
    return digest_on_disk(model)


def _file_of(module: str, source: Path) -> Path | None:
    """A module's file, if it is `source` or lies in it."""
    top, *inner = module.split(".")
    if top != source.stem:
        return None
    path = source.joinpath(*inner)
    return next((file for file in (path / "__init__.py", path.with_suffix(".py")) if file.is_file()), None)


def _imports(node: ast.AST, package: str, source: Path) -> Iterator[str]:
    """The modules whose content the code uses, at its top or in its functions."""
    if isinstance(node, ast.Import):
        for alias in node.names:
            parts = alias.name.split(".")  # `import a.b` gives access to `a` as well
            yield from [alias.name] if alias.asname else accumulate(parts, "{}.{}".format)
    elif isinstance(node, ast.ImportFrom):
        with suppress(ImportError):  # a relative import that leads out of the package, which never runs
            base = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                yield f"{base}.{alias.name}" if _is_submodule(base, alias.name, source) else base
    elif isinstance(node, ast.If) and ast.unparse(node.test) in _NOT_ON_IMPORT:
        for statement in node.orelse:
            yield from _imports(statement, package, source)
    else:
        for child in ast.iter_child_nodes(node):
            yield from _imports(child, package, source)


def _is_submodule(package: str, name: str, source: Path) -> bool:
    """Whether `from package import name` gives a module. `__init__.py` may have bound the name anew."""
    if not _file_of(f"{package}.{name}", source):
        return False
    bound = vars(sys.modules[package]) if package in sys.modules else {}
    return name not in bound or isinstance(bound[name], ModuleType)
