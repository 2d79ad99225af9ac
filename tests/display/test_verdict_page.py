"""`check --html`, and reports and hosts in a notebook, against the JSON and the terminal."""

import json

import mmaptool
from mmaptool.units import format_size
from tests.display.pages import MEASUREMENT, Page
from tests.fit.hosts import linux
from tests.support import invoke

SMALL = {"from_file": MEASUREMENT, "host": linux(), "memory": "400m", "shm_size": "16m"}


def test_the_page_has_the_verdict_each_peak_and_every_fix(tmp_path):
    result = mmaptool.check(**SMALL, html=tmp_path / "page.html").to_dict()
    page = Page((tmp_path / "page.html").read_text())
    assert "FAILS shm-full" in page.text or "FAILS host-oom-kill" in page.text
    for phase in result["phases"]:
        assert format_size(phase["ram"]) in page.text
    assert "RAM (the line marks the limit, 400 MiB)" in page.text
    assert "/dev/shm (the line marks the limit, 16 MiB)" in page.text
    for finding in result["findings"]:
        assert " ".join(finding["message"].split()) in page.text
        assert finding["fixes"][0]["text"].partition(";")[0] in page.text
    largest = max(result["uses"], key=lambda use: use["bytes"])
    assert [largest["what"], format_size(largest["bytes"])] in page.rows

    bars_over = [each for _, each in page.elements if each.get("class") == "fill fails"]
    limits = {"ram": 400 * 2**20, "shm": 16 * 2**20}
    assert len(bars_over) == sum(phase[kind] > limit for phase in result["phases"] for kind, limit in limits.items())


def test_the_command_writes_the_page_beside_its_usual_answer(tmp_path):
    before = json.loads(MEASUREMENT.read_text())
    before["loaders"][0]["surveys"][0]["workers"] = 1
    (tmp_path / "before.json").write_text(json.dumps(before))
    options = "--from", MEASUREMENT, "--baseline", tmp_path / "before.json", "--memory", "8g", "--json"
    result = json.loads(invoke("check", *options, "--html", tmp_path / "page.html").stdout)
    rows = Page((tmp_path / "page.html").read_text()).rows
    for change in result["baseline"]:
        sizes = ["none" if change[key] is None else format_size(change[key]) for key in ("before", "after")]
        assert [change["what"], *sizes] in [row[:3] for row in rows]


def test_a_page_that_cannot_be_saved_is_refused_before_the_run(tmp_path):
    arguments = "--html", tmp_path / "missing/page.html", "--", "no-such-program"
    assert "cannot be saved" in invoke("check", *arguments, code=2).stderr


def test_print_gives_the_verdict_and_the_first_fix():
    for report in mmaptool.check(**SMALL), mmaptool.plan(shape=(10**6, 1000), dtype="f4", layout="ram", memory="1g"):
        lines, finding = str(report).splitlines(), report.to_dict()["findings"][0]
        assert lines[0].startswith("FAILS: ")
        assert lines[2] == f"  fix: {finding['fixes'][0]['text']}"
        assert " ".join(finding["message"].split()) in Page(report._repr_html_()).text


def test_a_host_shows_as_the_command_does():
    host = mmaptool.host()
    assert str(host).splitlines()[0] == invoke("host").stdout.splitlines()[0]
    assert format_size(host.ram.total) in next(row for row in Page(host._repr_html_()).rows if row[:1] == ["RAM"])
