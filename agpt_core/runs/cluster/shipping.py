"""Sending a run's inputs out, and pointing its config at the copies."""

import hashlib
from pathlib import Path
from typing import Any

from agpt_core.base.files import write_atomically
from agpt_core.experiment.config import stored_settings
from agpt_core.experiment.keys import CORPUS_KEYS, FILE_KEYS, nest
from agpt_core.text.records import record_path
from agpt_core.text.samples import read_sample
from agpt_core.text.sources import read_source
from agpt_core.text.split import END, SEPARATOR

Parcel = dict[str, bytes]
"""The files of one input, by the suffix that each adds to its name."""


def inputs_of(config: dict[str, Any]) -> dict[str, str]:
    """The key that names each input, by the input's path or name."""
    settings = stored_settings(config)
    return {settings[k]: k for k in CORPUS_KEYS + FILE_KEYS if settings.get(k)} | dict.fromkeys(
        config["plugins"], "plugins"
    )


def pack(source: str, key: str, encoding: str) -> Parcel:
    """Texts travel as they were read, in UTF-8, so a worker needs no network and no folder."""
    if key in CORPUS_KEYS:
        content = read_source(source, encoding).encode("utf-8-sig")
    elif key == "synth.path":
        content = (
            read_sample(Path(source), encoding).text.replace(END, SEPARATOR).encode("utf-8-sig")
        )
    else:
        content = Path(source).read_bytes()
    record = record_path(Path(source))
    has_record = Path(source).is_absolute() and record.is_file()
    return {"": content} | (
        {record.name.removeprefix(Path(source).name): record.read_bytes()} if has_record else {}
    )


def unpack(config: dict[str, Any], parcels: dict[str, Parcel], folder: Path) -> dict[str, Any]:
    """Write the inputs below `folder`, and return the config that reads them from there."""
    moved = {}
    for source, parcel in parcels.items():
        place = folder / hashlib.sha256(source.encode(errors="replace")).hexdigest()[:16]
        place.mkdir(parents=True)
        moved[source] = str(
            place / (Path(source).name.removesuffix(".gz").removesuffix(".GZ") or "input")
        )
        for suffix, content in parcel.items():
            write_atomically(Path(moved[source] + suffix), content)
    settings = stored_settings(config) | {"corpus.encoding": "utf-8"}
    for key in CORPUS_KEYS + FILE_KEYS:
        if settings.get(key):
            settings[key] = moved[settings[key]]
    return (
        config
        | nest(settings)
        | {
            "plugins": [moved[plugin] for plugin in config["plugins"]],
            "checksums": {
                moved[source]: checksum for source, checksum in config["checksums"].items()
            },
            "as_queued": config,
        }
    )
