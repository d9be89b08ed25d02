"""Users' own code, as files: what names it, and which files belong to it. Nothing is imported."""

import ast
import math
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from fedmq.errors import InputError


def is_file(reference: str) -> bool:
    return reference.endswith(".py") or "/" in reference


def check_reference(reference: str) -> str:
    """A module's name as it is, or the absolute path of a file that exists."""
    if not is_file(reference):
        if not re.fullmatch(r"\w+(\.\w+)*", reference):
            raise InputError(f"{reference!r} is neither a .py file nor the name of a module.")
        if not Path(f"{reference}.py").is_file():
            return reference
        reference += ".py"  # The working folder is not on a console script's import path.
    path = _absolute(Path(reference).expanduser())
    if path.suffix != ".py" or not path.is_file():
        raise InputError(f"There is no Python file at {path}.")
    return str(path)


def read_sources(
    main: Path, helpers: Iterable[Path] = (), most_bytes: float = math.inf
) -> dict[str, bytes]:
    """`main`, `helpers` and the modules beside `main` that they import, by relative path."""
    folder = _absolute(main).parent
    files: dict[Path, bytes] = {}
    pending = [_absolute(path) for path in (main, *helpers)]
    while pending:
        if (path := pending.pop()) in files:
            continue
        if not path.is_relative_to(folder):
            raise InputError(f"The helper {path} is outside the task's folder, {folder}.")
        if path.is_dir():
            pending += (inner for inner in path.iterdir() if not _is_litter(inner))
            continue
        files[path] = read_file(path, most_bytes)
        if path.suffix == ".py":
            pending += _imported(path, files[path], folder)
    return {path.relative_to(folder).as_posix(): data for path, data in files.items()}


def _absolute(path: Path) -> Path:
    """Without `..`, but with links kept, since an import finds a link by its own name."""
    return Path(os.path.normpath(path.absolute()))


def _is_litter(path: Path) -> bool:
    return path.name.startswith(".") or path.name == "__pycache__"


def read_file(path: Path, most_bytes: float = math.inf) -> bytes:
    try:
        if path.stat().st_size > most_bytes:
            raise InputError(f"{path} is larger than an update may be, {most_bytes:,} bytes.")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def _imported(path: Path, source: bytes, folder: Path) -> Iterator[Path]:
    try:
        tree = ast.parse(source)
    except SyntaxError as error:
        raise InputError(
            f"{path} has a syntax error on line {error.lineno}: {error.msg}."
        ) from None
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.add(node.module)
    # In a checkout, fedmq itself may lie beside the task.
    for name in {name.partition(".")[0] for name in names} - {"fedmq", "device_agent"}:
        yield from folder.glob(f"{name}.py")
        yield from folder.glob(f"{name}/**/*.py")
