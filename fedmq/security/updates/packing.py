"""Bundles from the operator's files. The same files always give the same bytes."""

import ast
import io
import os
import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from fedmq.errors import InputError
from fedmq.security.updates.archive import check
from fedmq.security.updates.manifest import CONTENT_BYTES, NAME, Bundle, Refused


def task_bundle(main: Path, helpers: Iterable[Path] = ()) -> Bundle:
    """`main` and `helpers`, with the modules beside `main` that any of them imports."""
    if main.suffix != ".py" or not re.fullmatch(NAME, main.stem):
        raise InputError(f"A task is a .py file named in letters, digits and '_', not {main}.")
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
        files[path] = _read(path)
        if path.suffix == ".py":
            pending += _imported(path, files[path], folder)
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for path, data in sorted(files.items()):
            entry = zipfile.ZipInfo(path.relative_to(folder).as_posix())
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return _checked(Bundle("task", main.stem, content.getvalue()), main)


def wheel_bundle(wheel: Path) -> Bundle:
    if not (match := re.fullmatch(rf"fedmq-({NAME})-py3-none-any\.whl", wheel.name)):
        raise InputError(f"{wheel} is not a fedmq wheel, named fedmq-VERSION-py3-none-any.whl.")
    return _checked(Bundle("wheel", match[1], _read(wheel)), wheel)


def _checked(bundle: Bundle, source: Path) -> Bundle:
    try:
        check(bundle)
    except Refused as error:
        raise InputError(f"Devices would refuse {source}: {error.reason}.") from None
    return bundle


def _absolute(path: Path) -> Path:
    """Without `..`, but with links kept, since an import finds a link by its own name."""
    return Path(os.path.normpath(path.absolute()))


def _is_litter(path: Path) -> bool:
    return path.name.startswith(".") or path.name == "__pycache__"


def _read(path: Path) -> bytes:
    try:
        if path.stat().st_size > CONTENT_BYTES:
            raise InputError(f"{path} is larger than an update may be, {CONTENT_BYTES:,} bytes.")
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
