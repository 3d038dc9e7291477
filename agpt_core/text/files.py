"""Text files as people save them: any line ends, a BOM or none, accents composed or not."""

import gzip
import hashlib
import unicodedata
import zlib
from pathlib import Path

from agpt_core.base.errors import InputError
from agpt_core.base.limits import MAX_CORPUS_BYTES

RECORD_SUFFIX = ".agpt.json"
_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx"}
_ENCODING_HINT = 'Name its encoding, as in --encoding latin-1 or corpus.encoding = "utf-16".'


def checksum(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def read_file(path: Path, encoding: str = "utf-8", limit: int = MAX_CORPUS_BYTES) -> str:
    """A file's text, with newlines for line ends and no BOM. Accents stay as they were saved."""
    try:
        _check_size(path, path.stat().st_size, limit)
        opener = gzip.open if path.suffix.lower() == ".gz" else open
        with opener(path, "rt", encoding=encoding) as file:
            blocks = []
            while block := file.read(1 << 24):
                blocks.append(block)
                _check_size(path, sum(map(len, blocks)), limit)
    except UnicodeError:
        raise InputError(f"{path} is not {encoding} text.", _ENCODING_HINT) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a whole gzip file: {error}.", "Pack it again.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from None
    text = "".join(blocks).removeprefix("\ufeff")
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes, so it is not {encoding} text.", _ENCODING_HINT)
    return text


def read_folder(folder: Path, encoding: str) -> str:
    """Every file below `folder` that is not hidden, in order of name, each ending in a newline."""
    files = [path for path in folder.rglob("*") if _is_content(path, folder)]
    files.sort(key=lambda path: [composed(part) for part in path.parts])
    _check_size(folder, sum(path.stat().st_size for path in files), MAX_CORPUS_BYTES)
    texts, room = [], MAX_CORPUS_BYTES
    for path in files:
        text = read_file(path, encoding, room)
        texts.append(text if not text or text.endswith("\n") else text + "\n")
        room -= len(text)
    return "".join(texts)


def _is_content(path: Path, folder: Path) -> bool:
    parts = path.relative_to(folder).parts
    hidden = any(part.startswith(".") or part.lower() in _CLUTTER for part in parts)
    return not hidden and path.is_file() and not path.name.endswith(RECORD_SUFFIX)


def _check_size(path: Path, size: int, limit: int) -> None:
    if size > limit:
        raise InputError(f"{path} is past the limit of {limit / 1e6:,.0f} MB.", "Use a part of it.")
