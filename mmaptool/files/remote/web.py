"""http:// and https://, through urllib3, which keeps connections, follows redirects and retries."""

from __future__ import annotations

import email.utils
import functools
import logging
import re
import tempfile
import threading
import urllib.request
import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import IO, Any
from urllib.parse import unquote

import urllib3

from mmaptool import __version__
from mmaptool.errors import RemoteError
from mmaptool.files.remote.service import Entry, RemoteObject, Service, missing
from mmaptool.files.urls import scrub, secrets_of
from mmaptool.units import KiB, MiB

_RETRY = urllib3.Retry(total=8, backoff_factor=0.05, status_forcelist=(408, 429, 500, 502, 503, 504))
_TIMEOUT = urllib3.Timeout(connect=10, read=30)
_CONNECTIONS = 16
_DOWNLOAD_ATTEMPTS = 5
_HEAD_BYTES = 256 * KiB  # enough to tell a file's format, and so worth a request of its own
_WHOLE_SIZE = re.compile(r"bytes [-*\d]+/(\d+)")
_log = logging.getLogger(__name__)


def _scrub_record(record: logging.LogRecord) -> bool:
    """urllib3 logs what it requests, retries and is redirected to, signatures included."""
    record.msg, record.args = scrub(record.getMessage()), ()
    return True


for _name in ("connectionpool", "poolmanager", "connection", "util.retry"):
    logging.getLogger(f"urllib3.{_name}").addFilter(_scrub_record)


class Site(Service):
    """It has no listings, so its only folders are datasets."""

    hint = "check the address and the network, and that a signed URL has not expired"

    def __init__(self, root: str) -> None:
        scheme, host = root.partition("://")[0], re.split("[/@]", root)[-1]
        proxy = None if urllib.request.proxy_bypass(host) else urllib.request.getproxies().get(scheme)
        with self.failures("reach", root):
            login = _basic_login("proxy_basic_auth", urllib3.util.parse_url(proxy or "").auth)
            make: Any = (
                functools.partial(urllib3.ProxyManager, proxy, proxy_headers=login) if proxy else urllib3.PoolManager
            )
            self._pool = make(maxsize=_CONNECTIONS, retries=_RETRY, timeout=_TIMEOUT)

    def _get(self, url: str, span: str | None, *, stream: bool) -> Any:
        """Always GET, since a URL that is signed for it refuses HEAD."""
        login, query = secrets_of(url) or ("", "")
        headers = {"User-Agent": f"mmaptool/{__version__}", **_basic_login("basic_auth", login)}
        address = re.sub("(?<=://)[^/]*@", "", url, count=1) + (query and f"?{query}")
        with self.failures("read", url):
            return self._pool.request(
                "GET",
                address,
                headers=headers | ({"Range": f"bytes={span}"} if span else {}),
                preload_content=not stream,  # a body that is cut short is then retried too
                decode_content=False,
            )

    def find(self, url: str) -> RemoteObject | None:
        reply = self._get(url, "0-0", stream=True)
        (reply.drain_conn if reply.status == 206 else reply.close)()
        # A bucket that may not be listed answers 403 for a missing file, such as an index that is only looked for.
        if reply.status in (404, 410) or (reply.status in (401, 403) and secrets_of(url) is None):
            return None
        is_page = reply.headers.get("Content-Type", "").startswith("text/html")
        if (is_page or reply.status == 403) and "." not in url.rpartition("/")[2] and self.is_folder(url):
            return None
        if reply.status not in (200, 206, 416):  # the last is for an empty file
            raise self._refusal(url, reply)
        version, changed = reply.headers.get("ETag"), reply.headers.get("Last-Modified")
        moment = None if version else email.utils.parsedate_tz(changed or "")
        modified_ns = email.utils.mktime_tz(moment) * 10**9 if moment else 0
        if reply.status != 200 and (size := _WHOLE_SIZE.fullmatch(reply.headers.get("Content-Range", ""))):
            return RemoteObject(int(size[1]), version or changed, functools.partial(self._read, url), modified_ns)
        _log.debug("%s is not served in ranges, so it is downloaded whole if it is read", url)
        download = _Download(self, url)
        length = reply.headers.get("Content-Length", "") if reply.status == 200 else ""
        return RemoteObject(
            int(length) if length.isdigit() else download.size(), version or changed, download.read, modified_ns
        )

    def _read(self, url: str, start: int, stop: int) -> bytes:
        reply = self._get(url, f"{start}-{stop - 1}", stream=False)
        if reply.status == 404:
            raise missing(url)
        if reply.status != 206 or not reply.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
            raise self._refusal(url, reply)
        return bytes(reply.data)

    def head(self, url: str, size: int) -> bytes:
        with self._get(url, None, stream=True) as reply, self.failures("read", url):
            if reply.status != 200:
                raise self._refusal(url, reply)
            return bytes(reply.read(size))

    def download(self, url: str, file: IO[bytes]) -> None:
        for attempts_left in reversed(range(_DOWNLOAD_ATTEMPTS)):  # urllib3 retries no body that is streamed
            reply = self._get(url, None, stream=True)
            if reply.status != 200:
                raise self._refusal(url, reply)
            file.truncate(file.seek(0))
            with self.failures("download", url):
                try:
                    file.writelines(reply.stream(MiB, decode_content=False))
                    break
                except urllib3.exceptions.HTTPError:
                    if not attempts_left:
                        raise

    def _refusal(self, url: str, reply: Any) -> RemoteError:
        return RemoteError(f"could not read {url}: the server answered {reply.status} {reply.reason}", self.hint)

    def is_folder(self, url: str) -> bool:
        reply = self._get(f"{url}/manifest.json", "0-4095", stream=True)
        with self.failures("read", url), reply:
            return reply.status in (200, 206) and b'"mmaptool"' in reply.read(4096)

    def entries(self, folder: str, *, recursive: bool) -> Mapping[str, Entry]:
        return {}


def _basic_login(kind: str, login: str | None) -> dict[str, str]:
    arguments: dict[str, Any] = {kind: unquote(login or "") or None}
    return urllib3.make_headers(**arguments)


class _Download:
    """A file from a server that gives only the whole, in a temporary file that has no name and so cannot be left."""

    def __init__(self, site: Site, url: str) -> None:
        self._site, self._url = site, url
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None

    def _content(self) -> IO[bytes]:
        if self._file is None:
            file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, file.close)
            self._site.download(self._url, file)
            self._file = file
        return self._file

    def size(self) -> int:
        return self._content().seek(0, 2)

    def read(self, start: int, stop: int) -> bytes:
        if stop <= _HEAD_BYTES and self._file is None:
            with suppress(RemoteError):  # then the whole is fetched, with retries
                return self._site.head(self._url, stop)[start:]
        with self._lock:
            self._content().seek(start)
            return self._content().read(stop - start)
