"""The manual's examples print what it shows, and its links lead somewhere."""

import re

import pytest

from support import manual_files, transcripts
from support.transcripts import ROOT

FILES = {
    "sessions": ["training"],
    "saving": ["training"],
    "folders": ["llama"],
    "models": ["llama"],
    "surgery": ["training", "jamba"],
    "formats": ["training", "gguf", "tflite"],
}


@pytest.mark.parametrize("page", FILES)
def test_examples(daemon, page):
    for name in FILES[page]:
        getattr(manual_files, name)()
    transcripts.replay(daemon, f"docs/{page}.md")


def test_the_replaced_tools(daemon):
    manual_files.h5_and_distiller()
    daemon.run("model.h5", "export", "/", "model.ckpt", "--format", "tensorflow")
    transcripts.replay(daemon, "docs/replaced-tools.md")


@pytest.mark.parametrize(
    ("printed", "is_same"),
    [
        ("a  1.0 of 3\nb\nc\nend\n", True),
        ("a 1.02 of 3\nend\n", True),
        ("a  1.2 of 3\nend\n", False),
        ("a  1.0 of 4\nend\n", False),
        ("a  1.0 of 3\nend\nerror\n", False),
        ("", False),
    ],
)
def test_what_counts_as_the_same_output(printed, is_same):
    assert transcripts.matches("a  1.0 of 3\n...\nend\n", printed) == is_same


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\]\((docs/[\w/-]+\.md)\)", (ROOT / "README.md").read_text()))
    assert listed == {str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md")}


def test_links_and_their_anchors():
    for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")):
        for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            file = page.parent / target if target else page
            assert file.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", file.read_text(), re.M)
                anchors = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
                assert anchor in anchors, (page.name, anchor)
