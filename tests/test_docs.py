"""The manual's examples run, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = {path: path.read_text("utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}


def test_examples_run(tmp_path):
    """A page's examples share their names. One process runs all, since imports are slow."""
    scripts = []
    for path, text in PAGES.items():
        if blocks := re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
            scripts.append(tmp_path / f"{path.stem}_page.py")
            scripts[-1].write_text("\n".join(blocks), "utf-8")
    assert len(scripts) >= 6
    runner = """
import runpy, sys, mindspeed_rope
for script in sys.argv[1:]:
    runpy.run_path(script)
    mindspeed_rope.unpatch_all()
"""
    subprocess.run([sys.executable, "-c", runner, *scripts], check=True, cwd=tmp_path)


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda path: path.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (page.parent / file).resolve() if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", PAGES[target], re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
