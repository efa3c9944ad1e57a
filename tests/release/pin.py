"""The pin of today's `Stored` classes and their fields. To bring it up to date:

PYTHONPATH=tests python -m release.pin
"""

from pathlib import Path

from graftd_daemon.sessions.journal import codec

PIN = Path(__file__).with_name("classes.txt")


def classes():
    codec.import_all()
    return [kind for kind in codec.stored_classes() if kind.__module__.startswith("graftd")]


def today():
    return sorted(" ".join([codec.tag_of(kind), *kind.__struct_fields__]) for kind in classes())


def read(file):
    return {name: fields for name, *fields in map(str.split, file.read_text().splitlines())}


def write(file):
    file.write_text("".join(f"{line}\n" for line in today()))


if __name__ == "__main__":
    write(PIN)
