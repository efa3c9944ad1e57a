"""Files of class names, as people save them."""

from pathlib import Path

import pytest

from graftd_daemon.compute.runners.scores import read_labels
from graftd_protocol.errors import UsageError


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\ufeffcat \r\ncafé\r\n\r\n"),
        ("a.json", '["cat", "café"]'),
        ("a.json", '{"1": ["n02", "café"], "0": ["n01", "cat"]}'),
        ("a.json", '{"model_type": "vit", "id2label": {"0": "cat", "1": "café"}}'),
    ],
)
def test_each_form_gives_the_names_in_order(name, text):
    Path(name).write_bytes(text.encode())
    assert read_labels(name) == ["cat", "café"]


def test_only_a_line_ending_parts_two_labels():
    Path("a.txt").write_bytes("a\x0c\nb\u2028c\n".encode())
    assert read_labels("a.txt") == ["a", "b\u2028c"]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.txt", "\n", "is empty"),
        ("a.json", '["cat",\n]', "not valid JSON: .*line [12] column"),
        ("a.json", "[" * 100_000, "not valid JSON"),
        ("a.json", '{"1": "cat", "2": "owl"}', "each of 0 to 1 to a label, and has the key '2'"),
        ("a.json", '{"cat": 0}', "has the key 'cat'"),
        ("a.json", '["cat", null]', "label 1 is null"),
        ("a.json", '[{"name": "cat"}]', 'label 0 is {"name": "cat"}'),
        ("a.json", '"cat"', "neither a list of labels nor a map"),
    ],
    ids=lambda value: value[:20],
)
def test_a_file_that_names_no_classes_is_refused(name, text, cause):
    Path(name).write_text(text)
    with pytest.raises(UsageError, match=cause):
        read_labels(name)
