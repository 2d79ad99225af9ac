"""Dataset repositories on the Hugging Face Hub, through huggingface_hub, which finds the token, pages and retries."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mmaptool.errors import RemoteError, require
from mmaptool.files.remote.service import Entry, RemoteObject, Service
from mmaptool.files.urls import HUB


class Hub(Service):
    hint = "check the name and the network; a private or gated dataset needs HF_TOKEN"

    def __init__(self) -> None:
        hub = require("huggingface_hub", extra="hub", purpose="reading from hf://")
        self._files = hub.HfFileSystem(skip_instance_cache=True)

    def _facts(self, url: str) -> Any:
        repository = "/".join(url.split("/")[:5])
        try:
            with self.failures("read", url):
                return self._files.info(url)
        except FileNotFoundError:
            if url != repository and self._facts(repository):
                return None
        raise RemoteError(f"{repository} does not exist, or is not open to you", self.hint)

    def find(self, url: str) -> RemoteObject | None:
        if not (facts := self._facts(url)) or facts["type"] != "file":
            return None

        def read(start: int, stop: int) -> bytes:
            with self.failures("read", url), self._files.open(url, cache_type="none") as file:
                file.seek(start)
                return bytes(file.read(stop - start))

        return RemoteObject(facts["size"], facts.get("blob_id"), read)

    def is_folder(self, url: str) -> bool:
        return self._facts(url) is not None

    def entries(self, folder: str, *, recursive: bool) -> Mapping[str, Entry]:
        if not (facts := self._facts(folder)) or facts["type"] == "file":
            return {}
        with self.failures("list", folder):
            found = self._files.find(folder, maxdepth=None if recursive else 1, withdirs=True, detail=True)
        start = len(facts["name"].removeprefix(HUB)) + 1
        return {
            path[start:]: Entry(each["size"] if each["type"] == "file" else None)
            for path, each in found.items()
            if path[start:]
        }
