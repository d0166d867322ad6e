"""The page of `bytewarp inspect --html`, in a real browser."""

import shutil
import sys

import pytest

from bytewarp.cli import main
from tests.jit.cli.test_commands import SOURCE, VECTOR

playwright = pytest.importorskip("playwright.sync_api")
BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium")
def test_picking_a_line_marks_what_it_became(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "source.py").write_text(SOURCE)
    assert main(["inspect", f"{tmp_path / 'source.py'}:scale", VECTOR, "--html", str(tmp_path / "page.html")]) == 0
    with playwright.sync_playwright() as driver:
        page, events = driver.chromium.launch(executable_path=BROWSER, args=OFFLINE).new_page(), []
        for name in ("dialog", "pageerror", "request"):
            page.on(name, lambda _, name=name: events.append(name))
        page.goto((tmp_path / "page.html").as_uri())

        def marked(column):
            return " ".join(page.locator(f'[aria-label="{column}"] .marked:visible').all_inner_texts())

        page.locator('[aria-label="source"]').get_by_text("return v * 3").click()
        assert "mul.rn.f32" in marked("ptx") and "sqrt" not in marked("ptx") and not marked("llvm")
        page.get_by_role("checkbox", name="llvm", exact=True).check()
        assert "fmul" in marked("llvm")
        page.locator('[aria-label="ptx"]').get_by_text("sqrt.rn.f64").click()
        assert "math.sqrt" in marked("source") and "v * 3" not in marked("source")
        assert events == ["request"]
