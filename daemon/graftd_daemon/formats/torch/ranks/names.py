"""Tell from file names which files are the ranks of one checkpoint.

A set of files is named by a pattern, in which `*` stands for the rank. A path that ends in such a
pattern opens that set, which serves for a folder that holds several.
"""

import os
import re
from typing import Literal, NamedTuple

from graftd_daemon.formats import remote, signatures
from graftd_daemon.formats.api import Candidate
from graftd_protocol import urls

Kind = Literal["tensor-parallel", "safetensors", "dtensor"]

LATEST = "latest"  # the file in which DeepSpeed names its newest subfolder
ZERO_FILE = re.compile(r"(bf16_)?zero_pp_rank_(\d{1,6})_?mp_rank_(\d+)_(optim|model)_states\.pt")
ZERO_MODEL = "mp_rank_00_model_states.pt"  # of stages 1 and 2
MEGATRON_FILE = "model_optim_rng.pt"  # in a subfolder for each rank

# The first that matches decides. The groups are what precedes the rank, the rank, and the rest.
_KINDS: tuple[tuple[Kind, re.Pattern[str]], ...] = (
    ("safetensors", re.compile(r"(shard-)(\d{1,6})(-model-\d+-of-\d+\.safetensors)")),
    ("tensor-parallel", re.compile(r"(consolidated\.)(\d{1,6})(\.pth?)")),
    ("tensor-parallel", re.compile(r"(mp_rank_)(\d{1,6})((?:_\d+)*|(?:_model_states)?\.pth?)")),
    ("dtensor", re.compile(r"(.*rank[_-]?)(\d{1,6})((?:\D.*)?\.(?:pth?|bin))")),
    ("dtensor", re.compile(r"(|.*\D)(\d{1,6})(\D*\.(?:pth?|bin))")),
)


class Member(NamedTuple):
    kind: Kind
    pattern: str
    rank: int
    digits: int  # to which the rank is padded


class RankSet(NamedTuple):
    kind: Kind
    pattern: str
    members: dict[str, int]  # each name's rank, in order
    digits: int

    def name_of(self, rank: int) -> str:
        return self.pattern.replace("*", str(rank).zfill(self.digits), 1)


def member(name: str) -> Member | None:
    """What a name would be in a set. Only its content shows whether a file holds DTensors."""
    for kind, pattern in _KINDS:
        if not ZERO_FILE.fullmatch(name) and (found := pattern.fullmatch(name)):
            before, rank, after = found.groups()
            after = "-model-*.safetensors" if kind == "safetensors" else after
            return Member(kind, f"{before}*{after}", int(rank), len(rank))
    return None


def child(folder: Candidate, name: str) -> Candidate:
    return folder.beside(os.path.join(folder.path, name))


def _sets(folder: Candidate) -> list[RankSet]:
    found: dict[str, RankSet] = {}
    members = [(known, name) for name in folder.names if (known := member(name))]
    for (kind, pattern, rank, digits), name in sorted(members):
        found.setdefault(pattern, RankSet(kind, pattern, {}, digits)).members[name] = rank
    return list(found.values())


def holds(folder: Candidate, files: RankSet, *classes: bytes) -> bool:
    """The pickle comes first in a torch file. Two files are tried, since one may be damaged."""
    heads = [child(folder, name).head for name in list(files.members)[:2]]
    return any(b"\n%s\n" % name in head for head in heads for name in classes)


def _is_of_ranks(folder: Candidate, files: RankSet) -> bool:
    is_named = files.kind != "dtensor" or "rank" in files.pattern
    return is_named or holds(folder, files, b"DTensor", b"ShardedTensor")


def sets_in(folder: Candidate) -> list[RankSet]:
    """The sets of a folder that may be of ranks."""
    return [files for files in _sets(folder) if _is_of_ranks(folder, files)]


def main_set(sets: list[RankSet]) -> RankSet | None:
    """The set that its folder opens as: the only one, or else the model's."""
    models = [
        files for files in sets if files.kind != "dtensor" or files.pattern.startswith("model")
    ]
    return next((found[0] for found in (sets, models) if len(found) == 1), None)


def folder_of(candidate: Candidate) -> Candidate:
    return candidate if candidate.is_folder else candidate.beside(os.path.dirname(candidate.path))


def sets_at(candidate: Candidate) -> list[RankSet]:
    """The sets of a folder, or the one that a pattern names."""
    if candidate.is_folder:
        return sets_in(candidate)
    pattern = os.path.basename(candidate.path)
    if "*" not in pattern or candidate.is_file:
        return []
    return [files for files in _sets(folder_of(candidate)) if files.pattern == pattern]


def claims_ranks(candidate: Candidate) -> bool:
    return bool(sets_at(candidate))


def _has_zero_files(folder: Candidate) -> bool:
    return any(map(ZERO_FILE.fullmatch, folder.names))


def latest_tag(folder: Candidate) -> str | None:
    """The subfolder that DeepSpeed would resume from."""
    pointer = child(folder, LATEST)
    if LATEST not in folder.names or not pointer.is_file:
        return None
    tag = pointer.head.decode("utf-8-sig", "replace").strip()
    return tag if re.fullmatch(r"[^/\0]{1,200}", tag) and tag.strip(".") else None


def claims_zero(candidate: Candidate) -> bool:
    if not candidate.is_folder:
        return False
    if _has_zero_files(candidate):
        return True
    if (tag := latest_tag(candidate)) is None:
        return False
    step = child(candidate, tag)
    return _has_zero_files(step) or (tag.startswith("global_step") and not step.is_folder)


def _folder_at(path: str) -> Candidate:
    return remote.candidate_at(path) if urls.is_url(path) else Candidate(path)


def whole_zero(path: str) -> str | None:
    folder, name = os.path.split(path)
    if ZERO_FILE.fullmatch(name) or (name == ZERO_MODEL and _has_zero_files(_folder_at(folder))):
        return folder
    return None


def whole_ranks(path: str) -> str | None:
    home, name = os.path.split(path)
    if name == MEGATRON_FILE:
        home, name = os.path.split(home)
    if (own := member(name)) is None:
        return None
    folder = _folder_at(home)
    sets = sets_in(folder)
    if not any(files.pattern == own.pattern for files in sets):
        return None
    main = main_set(sets)
    is_taken = signatures.hf(folder) or signatures.dcp(folder) or _has_zero_files(folder)
    is_main = main is not None and main.pattern == own.pattern and not is_taken
    return home if is_main else os.path.join(home, own.pattern)
