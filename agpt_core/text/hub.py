"""`hf:NAME`: the files of a folder, or of a repository on the Hugging Face Hub."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from agpt_core.base.errors import InputError
from agpt_core.text.sources import absolute_path

HF = "hf:"
TOKENIZER_FILE = "tokenizer.json"
CONFIG_FILE = "config.json"


def is_hf(name: object) -> bool:
    return isinstance(name, str) and name.startswith(HF)


def require(package: str, extra: str, needed_by: str) -> None:
    if find_spec(package) is None:
        raise InputError(
            f"{needed_by} needs the package {package}, which is not installed.",
            f'Install the {extra} extra. In agpt\'s folder: pip install ".[{extra}]".',
        )


def local_folder(name: str, base: Path) -> Path | None:
    """The folder that `hf:NAME` names, if there is one. It wins over a repository of that name."""
    word = name.removeprefix(HF)
    folder = Path(absolute_path(word, base))
    if word and folder.is_dir():
        return folder
    if word.startswith((".", "~")) or Path(word).is_absolute():
        raise InputError(f"There is no folder {folder}.", "Check the path.")
    return None


@dataclass(frozen=True)
class Repository:
    """A repository on the Hub. A file that was downloaded before needs no network."""

    name: str
    revision: str | None = None
    """A branch, a tag or a commit. Unset, it is main, as it was when first downloaded."""

    @classmethod
    def named(cls, name: str) -> "Repository":
        """From `hf:NAME` or `hf:NAME@REVISION`."""
        repository, _, revision = name.removeprefix(HF).partition("@")
        return cls(repository, revision or None)

    def file(self, name: str) -> Path | None:
        """Its path in the Hub's own cache, or None if the repository has no such file."""
        require("huggingface_hub", "tokenizers", f"{HF}{self.name}")
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        named = f"{HF}{self.name}"
        try:
            if cached := try_to_load_from_cache(self.name, name, revision=self.revision):
                return Path(cached) if isinstance(cached, str) else None
            return Path(hf_hub_download(self.name, name, revision=self.revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.GatedRepoError:
            hint = "Accept its terms on its page, then run: hf auth login"
            raise InputError(f"{named} is gated.", hint) from None
        except errors.RevisionNotFoundError:
            hint = "Give a branch, a tag or a whole commit hash."
            raise InputError(f"{named} has no revision {self.revision}.", hint) from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise _unknown(named) from None
        except (OSError, errors.HTTPError) as error:
            cause = error.__cause__ or error
            if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 403:
                raise _unknown(named) from None
            raise InputError(
                f"Cannot download {name} of {named}: {str(cause).partition(chr(10))[0][:200]}",
                "Check the network and HF_HUB_OFFLINE, or name a copy of it: hf:FOLDER.",
            ) from None


def _unknown(name: str) -> InputError:
    return InputError(
        f"{name} is not a folder, and the Hugging Face Hub has no such model.",
        "Write it as in hf:distilbert/distilgpt2. For a private one, run: hf auth login",
    )


def tokenizer_file(source: str) -> Path:
    """The file that `corpus.tokenizer` names: by its path, or as `hf:NAME`."""
    if not is_hf(source):
        return Path(source)
    if folder := local_folder(source, Path.cwd()):
        return folder / TOKENIZER_FILE
    if file := Repository.named(source).file(TOKENIZER_FILE):
        return file
    raise no_tokenizer(source)


def no_tokenizer(name: str) -> InputError:
    return InputError(
        f"{name} has no {TOKENIZER_FILE}.",
        "Save one to a folder, with AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER).",
    )
