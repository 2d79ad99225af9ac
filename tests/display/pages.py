"""Reading a page back with Python's own HTML parser."""

import base64
import json
from html.parser import HTMLParser

from tests.support import ROOT, invoke

HOSTILE = """"'><script>document.title='x'</script><img src=http://127.0.0.1:9/x id=injected>{{7*7}}&amp;"""
HOSTILE_NAME = '"><i id=injected>'
MEASUREMENT = ROOT / "tests/fit/rehearsal/measurement-version-1.json"


class Page(HTMLParser):
    """The `elements` of some HTML, its `text`, the cells of its tables' `rows`, and what is `marked`."""

    def __init__(self, html):
        super().__init__()
        self.elements, self.rows, self.marked, self._open, self._texts = [], [], [], [], []
        self.feed(html)
        self.text = " ".join(" ".join(self._texts).split())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        self._open.append(tag)
        if tag == "tr":
            self.rows.append([])

    def handle_endtag(self, tag):
        while self._open.pop() != tag:
            pass

    def handle_data(self, data):
        if "style" not in self._open and data.strip():
            self._texts.append(data)
            if "tr" in self._open:
                self.rows[-1].append(data.strip())
            if "mark" in self._open:
                self.marked.append(data)

    def files(self, tag):
        """The content of the data URL of each such element."""
        return [base64.b64decode(each["src"].partition(",")[2]) for name, each in self.elements if name == tag]


def inspected(path, folder, *options):
    invoke("inspect", path, "--html", folder / "page.html", *options)
    return Page((folder / "page.html").read_text(encoding="utf-8"))


def hostile_measurement(folder):
    """A saved measurement whose dataset and checkpoint have markup for names."""
    escaped = json.dumps(HOSTILE)[1:-1]
    (folder / "hostile.json").write_text(MEASUREMENT.read_text().replace("Rows", escaped).replace("model.pt", escaped))
    return folder / "hostile.json"
