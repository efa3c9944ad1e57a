"""Results in a real Jupyter kernel, which all these tests share."""

import ast
import base64
import io
import os
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
from jupyter_client import KernelManager
from PIL import Image
from safetensors.numpy import save_file

MARKUP = "<img src=x onerror=alert(1)>\"'$a$&amp;"


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.rows, self.text = [], [], ""
        self.feed(html.partition("</style>")[2])

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self.rows[-1].append("")

    def handle_data(self, data):
        self.text += data
        if self.rows and self.rows[-1]:
            self.rows[-1][-1] += data

    def values(self, name):
        return [attributes[name] for _, attributes in self.tags if name in attributes]


class Kernel:
    def __init__(self, client):
        self.client = client

    def run(self, code):
        """What the cell shows, by MIME type."""
        messages = []
        reply = self.client.execute_interactive(code, output_hook=messages.append, timeout=120)
        errors = [m["content"] for m in messages if m["msg_type"] == "error"]
        assert reply["content"]["status"] == "ok" and not errors, errors
        shown = (m["content"]["data"] for m in messages if m["msg_type"] == "execute_result")
        return next(shown, {})

    def page(self, code):
        return Parsed(self.run(code)["text/html"])

    def value(self, code):
        return ast.literal_eval(self.run(code)["text/plain"])

    def completions(self, code):
        return self.client.complete(code, reply=True, timeout=120)["content"]["matches"]


def write_models(folder):
    random = np.random.default_rng(0)
    base = {f"layers.{n}.{k}": random.normal(size=(8, 6)) for n in range(4) for k in ("up", MARKUP)}
    base["embed"] = random.normal(size=(100, 6))
    tuned = {key: value * 1.01 for key, value in base.items()}
    tuned["layers.2.up"] = base["layers.2.up"] * 1.5
    broken = tuned | {"layers.1.up": tuned["layers.1.up"].copy()}
    broken["layers.1.up"][5, 2] = np.nan
    (folder / "run").mkdir()
    for step, weights in enumerate((base, tuned, broken)):
        save_file(weights, folder / f"run/step-{step}.safetensors", {"note": MARKUP})
    save_file({f"n{n}x": np.ones(1) for n in range(1000)}, folder / "many.safetensors")


@pytest.fixture(scope="module")
def kernel(_shared_daemon, tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    write_models(folder)
    manager = KernelManager(ip="127.0.0.1", connection_file=str(folder / "kernel.json"))
    manager.kernel_spec.argv = [sys.executable, "-m", "ipykernel", "-f", "{connection_file}"]
    own = {"IPYTHONDIR": str(folder / "ipython")}
    manager.start_kernel(cwd=folder, env=os.environ | _shared_daemon.settings | own)
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(120)
        (started := Kernel(client)).run(
            "import graftd; BASE = 'run/step-0.safetensors'\n"
            "tuned = graftd.open('run/step-1.safetensors', private=True)\n"
            "broken = graftd.open('run/step-2.safetensors', private=True)"
        )
        yield started
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_what_takes_the_space(kernel):
    page = kernel.page("tuned.du(sort='size')")
    assert [(row[0], row[2]) for row in page.rows[:2]] == [
        ("4.8 KB", "/embed"),
        ("3.1 KB", "/layers"),
    ]
    assert page.values("style") == ["width:16.0ch", "width:10.25ch"]
    assert "4.8 KB" in kernel.run("tuned.du()")["text/plain"]


def test_what_changed_most(kernel):
    assert kernel.page("tuned.diff(BASE, top=3)").rows[1][:2] == ["/layers/2/up", "0.5"]
    cells = [a for _, a in kernel.page("tuned.diff(BASE, map=True)").tags if "title" in a]
    assert len(cells) == 9
    assert [a["title"] for a in cells if ",1.00)" in a["style"]] == ["/layers/2/up: rel 0.5"]


def test_where_the_first_nan_is(kernel):
    [finding] = kernel.page("broken.check()").rows
    assert finding[1] == "/layers/1/up" and "[5, 2]" in finding[2]
    [source] = kernel.page("broken.heatmap('layers/1/up')").values("src")
    pixels = np.array(Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2]))))
    assert np.argwhere((pixels == (255, 0, 255)).all(axis=2)).tolist() == [[5, 2]]
    assert "first NaN at step 2" in kernel.page("graftd.Run('run').timeline()").text


def test_a_tree_folds_and_a_histogram_counts(kernel):
    html = kernel.run("tuned")["text/html"]
    assert html.count("<details") == html.count("</details>") == 3
    assert "{0..3}" in Parsed(html).text
    titles = kernel.page("tuned.hist('embed')").values("title")
    assert sum(int(title.rpartition(" ")[2]) for title in titles) == 600


@pytest.mark.parametrize(
    "call",
    [
        *("tree()", "find()", "stats()", "info()", "hash()", "cat('__metadata__')"),
        *("du('layers/0')", "diff(BASE, map=True)", "diff(BASE, top=9)"),
        *("hist('layers/0/<*')", "heatmap('layers/0/<*')", "rm('layers/0/<*', dry_run=True)"),
    ],
)
def test_names_stay_text(kernel, call):
    page = kernel.page(f"tuned.{call}")
    assert "<img" in page.text and "&amp" in page.text
    assert {name for _, attributes in page.tags for name in attributes} <= {
        *("class", "style", "title", "colspan", "open", "alt", "src")
    }
    assert all(source.startswith("data:image/png") for source in page.values("src"))


def test_tables_become_data_frames(kernel):
    largest = "tuned.diff(BASE).to_pandas().set_index('path').relativeNorm.idxmax()"
    assert kernel.value(largest) == "/layers/2/up"
    assert kernel.value("broken.stats().to_pandas().query('nan > 0').path.tolist()") == [
        "/layers/1/up"
    ]
    assert kernel.value("tuned.check().to_pandas().query('count > 0').path.tolist()") == []
    assert kernel.value("int(tuned.hist('embed').to_pandas()['count'].sum())") == 600
    assert kernel.value("tuned.heatmap('layers/0/up').to_pandas().shape") == (8, 6)
    assert kernel.value("graftd.Run('run').table().to_pandas().step.tolist()") == [0, 1, 2]
    spoilt = "graftd.Run('run').timeline().to_pandas().query('notFinite > 0').step.tolist()"
    assert kernel.value(spoilt) == [2]


def test_keys_complete(kernel):
    assert kernel.completions('tuned["/layers/2/u') == ["/layers/2/up"]
    assert kernel.completions("tuned['emb") == ["embed"]


def test_a_long_table_is_cut_and_says_so(kernel):
    page = kernel.page("graftd.open('many.safetensors', private=True).stats()")
    assert len(page.rows) == 401 and page.rows[-1][0] == "total"
    assert "602 more lines" in page.text


def test_what_has_no_drawing_shows_as_a_dict(kernel):
    assert kernel.value("tuned.cd('/')")["path"] == "/"
    assert "entries" in kernel.value("usage = tuned.du(); del usage['total']; usage")
