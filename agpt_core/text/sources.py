"""From a corpus's name or path to its text."""

import os
from pathlib import Path

from agpt_core.base.errors import InputError, suggest
from agpt_core.text.files import composed, read_file, read_folder
from agpt_core.text.named import NAMED


def absolute_path(path: str, base: Path) -> str:
    """Tolerates what people type: `~`, and accents composed otherwise than on the disk."""
    if "\0" in path:
        raise InputError(f"{path!r} is not a path.", "Remove the NUL character.")
    try:
        whole = (base / Path(path).expanduser()).absolute()
        found = Path(whole.anchor)
        for part in whole.parts[1:]:
            if found.is_dir() and not (found / part).exists():
                twins = (p.name for p in found.iterdir() if composed(p.name) == composed(part))
                part = next(twins, part)
            found /= part
        # Not the last part: a file's record lies beside the name that was given.
        return str(found.resolve() if found.is_dir() else found.parent.resolve() / found.name)
    except (OSError, RuntimeError) as error:
        raise InputError(f"Cannot use the path {path}: {error}.", "Check the path.") from None


def locate(source: str, base: Path) -> str:
    """A name as it is, and a path made absolute. `./shakespeare` is the path."""
    return source if source in NAMED else absolute_path(source, base)


def is_at_hand(source: str) -> bool:
    if source in NAMED:
        return not NAMED[source].missing()
    return os.path.exists(source)  # noqa: PTH110 (Path.exists raises on an overlong name)


def short_name(source: str) -> str:
    return Path(source).name


def read_source(source: str, encoding: str = "utf-8") -> str:
    """The text in NFC. A named corpus is fetched if need be, and is always UTF-8."""
    path = Path(source)
    if source in NAMED:
        text = NAMED[source].read()
    elif path.is_dir():
        text = read_folder(path, encoding)
    elif path.is_file():
        text = read_file(path, encoding)
    elif path.exists():
        raise InputError(f"{source} is not a file, and runs read it anew.", "Save it to one first.")
    else:
        hint = f"Give a text file, a folder or a name. {suggest(path.name, NAMED)}"
        raise InputError(f"There is no corpus at {source}.", hint)
    if not text:
        raise InputError(f"{source} is empty.", "Give a corpus with text in it.")
    return composed(text)
