import pytest
import torch

import graftd
from support.samples import saved

FORMS = [
    "left down\nright up\n",
    "\ufeffold,new\r\nleft,down\r\n\r\nright , up,\r\n,,\r\n",
    'My renames\nsep=;\n"left";"down"\n"right";"up"',
    "# comment\n/left/weight -> down.weight  # why\nright.weight\t=>\tup.weight\n",
    '{"left.": "down.", "right": "up"}',
    "left: down\n'right': 'up',\n",
    "| from | to |\n|---|---|\n| `left` | `down` |\n| right | up |\n",
]


@pytest.fixture
def ckpt(opened):
    saved({"up.weight": torch.ones(3), "down.weight": torch.ones(3)}, "other.pt")
    return opened(saved({"left.weight": torch.ones(3), "right.weight": torch.zeros(3)}, "a.pt"))


@pytest.mark.parametrize(
    "content", [*(form.encode() for form in FORMS), FORMS[0].encode("utf-16")], ids=range(8)
)
def test_pairs_as_people_write_them(content, ckpt, tmp_path):
    (tmp_path / "pairs").write_bytes(content)
    assert ckpt.fit("other.pt", pairs="pairs", apply=True)["ok"]
    assert ckpt["/down/weight"].all() and not ckpt["/up/weight"].any()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("lefft down", "line 1: this checkpoint has no lefft"),
        ("left down\nright upp", "line 2: the reference has no upp"),
        ("down left", "must come first"),
        ("left down\nleft up", "another new name"),
        ("left down\nright down", "would both become down.weight"),
        ("left down up", "found 3"),
        ("l* down", "as many"),
        ("", "names no key"),
    ],
)
def test_a_bad_pair_is_named(text, cause, ckpt, tmp_path):
    (tmp_path / "pairs").write_text(text)
    with pytest.raises(graftd.UsageError, match=cause):
        ckpt.fit("other.pt", pairs="pairs", apply=True)


def test_a_star_carries_the_layer_number(opened, tmp_path):
    saved({f"blocks.{n}.{k}": torch.ones(2) for n in range(3) for k in "xy"}, "other.pt")
    ours = {f"h_{n}.{k}": torch.full((2,), n + ord(k)) for n in range(3) for k in "ab"}
    (tmp_path / "pairs").write_text("h_*.a blocks.*.y\nh_*.b blocks.*.x")
    ckpt = opened(saved(ours, "a.pt"))
    assert ckpt.fit("other.pt", pairs="pairs", apply=True)["ok"]
    assert torch.equal(ckpt["/blocks/2/x"], ours["h_2.b"])


def test_weak_proposals_are_taken_only_on_request(ckpt):
    with pytest.raises(graftd.UsageError, match="not sure: /left/weight -> up"):
        ckpt.export("/", "b.pt", like="other.pt")
    result = ckpt.fit("other.pt", apply=True, accept=True)
    assert result["ok"] and "check the model" in result["warnings"][0]
    assert ckpt["/up/weight"].all()
