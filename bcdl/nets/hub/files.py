"""Fetching the small files that describe a model."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download

from bcdl.errors import BcdlError, require


def config_of(name: str) -> dict[str, Any]:
    """The first thing that is fetched, so it tells a wrong name from a missing network."""
    require(not Path(name).is_file(), f"net.name={name} is a file. Give the model's folder.")
    wrong = f"net.name={name} is no folder, and no model that the Hugging Face Hub gives you."
    try:
        return json.loads(_fetched(name, "config.json"))
    except errors.LocalEntryNotFoundError as error:
        require(
            not isinstance(error.__cause__, errors.HfHubHTTPError),
            f"{wrong} Check the name, and your access. {_first_line(error.__cause__)}",
        )
        raise BcdlError(
            f"Cannot reach the Hugging Face Hub, and {name} is not in its cache here. Check the "
            "network and HF_HUB_OFFLINE, or give a folder that holds the model as net.name."
        ) from error
    except (errors.EntryNotFoundError, FileNotFoundError, json.JSONDecodeError) as error:
        raise BcdlError(
            f"{name} has no valid config.json, so it is no model of transformers. For another "
            "torch model, use net=custom or bcdl.compress."
        ) from error
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        raise BcdlError(
            f"{wrong} Check its spelling, as in net.name=distilbert/distilgpt2. A private or "
            "gated one needs `hf auth login`."
        ) from error


def optional(name: str, file: str) -> bytes | None:
    try:
        return _fetched(name, file)
    except (errors.EntryNotFoundError, FileNotFoundError):
        return None


def at_hand(name: str, file: str) -> bytes | None:
    """From a folder or the cache, without the network."""
    try:
        return _fetched(name, file, local_files_only=True) if name else None
    except (errors.EntryNotFoundError, errors.HFValidationError, FileNotFoundError):
        return None


def _fetched(name: str, file: str, local_files_only: bool = False) -> bytes:
    if Path(name).is_dir():
        return Path(name, file).read_bytes()
    return Path(hf_hub_download(name, file, local_files_only=local_files_only)).read_bytes()


def _first_line(error: object) -> str:
    return str(error).strip().partition("\n")[0]
