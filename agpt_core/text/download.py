"""Fetching a corpus's file. It appears under its name only once it is whole."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from agpt_core.base.errors import InputError


@dataclass(frozen=True)
class RemoteFile:
    name: str
    url: str
    sha256: str | None = None


class _Bar:
    """The part of tqdm's interface that pooch reports to."""

    def __init__(self, progress: Callable[[float], None]) -> None:
        self.progress, self.total, self.received = progress, 0, 0

    def update(self, size: int) -> None:
        self.received += size
        self.progress(min(self.received / self.total, 1) if self.total else 0)

    def reset(self) -> None:
        self.received = 0

    def close(self) -> None:
        self.progress(1)


def download(file: RemoteFile, folder: Path, progress: Callable[[float], None]) -> None:
    import pooch
    import requests

    pooch.get_logger().setLevel(logging.WARNING)
    downloader = pooch.HTTPDownloader(progressbar=_Bar(progress), chunk_size=1 << 16, timeout=15)
    try:
        pooch.retrieve(file.url, file.sha256, fname=file.name, path=folder, downloader=downloader)
    except requests.HTTPError as error:
        cause = f"the server answered {getattr(error.response, 'status_code', 'with an error')}"
    except requests.exceptions.ChunkedEncodingError:
        cause = "the transfer was cut short"
    except requests.RequestException:
        cause = "no connection"
    except OSError as error:
        cause = f"{folder} cannot be written ({error.strerror})"
    except ValueError:
        cause = "the file has the wrong checksum"
    else:
        return
    raise InputError(
        f"Cannot download {file.url}: {cause}.",
        f"Try again, or get it another way and save it as {file.name} in {folder} (AGPT_DATA).",
    )
