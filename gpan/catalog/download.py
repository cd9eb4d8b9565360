"""Files pinned by address and SHA-256: found on disk, or downloaded once."""

import os
import shutil
import urllib.request
from collections.abc import Mapping
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path

from gpan.core.errors import InputError
from gpan.core.files import atomic_write, home, sha256

TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class Pinned:
    """A data set's files, with their URL and checksums."""

    name: str
    url: str
    """Of the folder that holds the files."""
    sha256: Mapping[str, str]
    """By file name."""

    def fetch(self) -> Path:
        """The folder with these files, checked: under GPAN_DATA_DIR if it is there, else downloaded."""
        given = os.environ.get("GPAN_DATA_DIR")
        if not (given and (folder := Path(given).expanduser().resolve() / self.name).is_dir()):
            folder = home() / "data" / self.name
            for file in self.sha256:
                if not (folder / file).exists():
                    self._download(file, folder)
        for file in self.sha256:
            if not (folder / file).is_file():
                raise InputError(f"{folder / file} is missing. Get it from {self.url}/{file}.")
            if not self._matches(file, folder / file):
                raise InputError(
                    f"{folder / file} has the wrong SHA-256 checksum: it is cut off, or not the published "
                    f"{self.name}. Delete {folder} to download it again, or give its path to use it as it is."
                )
        return folder

    def _download(self, file: str, folder: Path) -> None:
        url = f"{self.url}/{file}"
        remedy = f"Try again, or put the file in $GPAN_DATA_DIR/{self.name}/."
        try:
            with atomic_write(folder / file) as scratch:
                with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as reply, scratch.open("wb") as out:
                    shutil.copyfileobj(reply, out)
                if not self._matches(file, scratch):
                    raise InputError(f"{url} arrived cut off or with the wrong SHA-256 checksum. {remedy}")
        except (OSError, HTTPException) as error:
            raise InputError(f"Cannot download {url}: {error}. {remedy}") from error

    def _matches(self, file: str, path: Path) -> bool:
        return sha256(path) == self.sha256[file]
