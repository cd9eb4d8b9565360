"""Users' own model classes, named `package.module:Class`: when they may be imported, and their files.

A stored model names its class, and must not be able to run code by doing so. Its class is used only if
the user has named it before under this GPAN_HOME or lists it in GPAN_MODELS, an installed package offers it
as a `gpan.models` entry point, or its module is already imported.
"""

import ast
import hashlib
import inspect
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib import import_module, metadata
from importlib.util import find_spec, resolve_name
from itertools import accumulate
from pathlib import Path
from types import ModuleType
from typing import Any

from gpan.core.errors import InputError, describe_error
from gpan.core.files import atomic_write, home
from gpan.core.model import Model
from gpan.core.version import PACKAGE

ENTRY_POINTS, TRUSTED = "gpan.models", "GPAN_MODELS"
_NOT_ON_IMPORT = ("TYPE_CHECKING", "typing.TYPE_CHECKING", "__name__ == '__main__'")
_registered: dict[str, type[Model[Any]]] = {}


def is_import_path(name: str) -> bool:
    return ":" in name


def import_path(model: object) -> str:
    if not isinstance(model, type):
        raise InputError(f"A model is a name or a class, not a {type(model).__name__}.")
    return f"{model.__module__}:{model.__qualname__}"


def register(model: str | type[Model[Any]]) -> str:
    """Import a class that the user names, and remember that they did. Returns its import path."""
    if isinstance(model, str) and model in _registered and "<locals>" in model:
        return model
    found = _checked(_import(model), model) if isinstance(model, str) else _checked(model, import_path(model))
    name = import_path(found)
    _registered[name] = found
    if source := source_of(found):
        with suppress(OSError), atomic_write(_trust_record(name)) as scratch:
            scratch.write_text(str(source))
    return name


def trusted_class(name: str) -> type[Model[Any]]:
    """The class that a stored model, run or champion names, if the rule above allows it."""
    if name in _registered:
        return _registered[name]
    module, _, attribute = name.partition(":")
    # Not getattr, which some modules answer by importing more.
    if module in sys.modules and attribute in vars(sys.modules[module]):
        return _checked(vars(sys.modules[module])[attribute], name)
    listed = [entry.strip() for entry in os.environ.get(TRUSTED, "").split(",")]
    installed = [entry.value for entry in metadata.entry_points(group=ENTRY_POINTS)]
    if name in listed + installed or _previously_registered(name):
        return _checked(_import(name), name)
    raise InputError(
        f"This model's class is {name}, and opening a model does not import code that you have not asked "
        f"for. If you trust it, import it first, or set {TRUSTED}={name}."
    )


def source_of(model: type) -> Path | None:
    """The top-level package or module that holds a class. None for one from a script or a notebook."""
    module = sys.modules.get(model.__module__)
    if model.__module__ == "__main__" or not (file := getattr(module, "__file__", None)):
        return None
    path, depth = Path(file).resolve(), model.__module__.count(".")
    depth += path.name == "__init__.py"
    return path.parents[depth - 1] if depth else path


def _previously_registered(name: str) -> bool:
    """Whether the user has named it, and importing it would find the same files. Makes them importable."""
    if not _trust_record(name).is_file():
        return False
    source = Path(_trust_record(name).read_text())
    if spec := find_spec(re.split("[.:]", name)[0]):
        # A namespace package may have several folders, and any of them could supply the module.
        places = spec.submodule_search_locations or [spec.origin or ""]
        return all(Path(place).resolve() == source for place in places)
    if source.exists():
        sys.path.append(str(source.parent))
    return source.exists()


def _trust_record(name: str) -> Path:
    return home() / "trusted-models" / hashlib.sha256(name.encode()).hexdigest()[:32]


def _import(name: str) -> object:
    module, _, attribute = name.partition(":")
    if not all(part.isidentifier() for part in [*module.split("."), attribute]):
        raise InputError(f"{name!r} is no import path. Write package.module:Class, as in shop.models:Mine.")
    if not find_spec(module.partition(".")[0]):
        sys.path.append(str(Path.cwd()))  # `python` looks there by itself, and a console script does not
    try:
        return getattr(import_module(module), attribute)
    except Exception as error:  # it runs the user's code
        raise InputError(f"Cannot import the model {name}: {describe_error(error)}.") from error


def _checked(found: object, name: str) -> type[Model[Any]]:
    if not (isinstance(found, type) and issubclass(found, Model)):
        raise InputError(f"{name} is no model. Subclass a class of gpan.models, such as NeuralSessionModel.")
    missing = [member for member in ("task", "defaults") if not hasattr(found, member)]
    if inspect.isabstract(found) or missing:
        raise InputError(f"{name} must define {', '.join([*sorted(found.__abstractmethods__), *missing])}.")
    return found


def needed_files(model: type) -> dict[str, Path]:
    """The class's module, and those of its package that import statements lead to from there.

    The keys are paths that start with the package's name. An `__init__.py` counts only if a name is taken
    from it, since it often imports the whole application. The package's other files may hold secrets.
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
