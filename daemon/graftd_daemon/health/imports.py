"""The names that an unsafe load of a pickle would import, sorted by how much they can do."""

import re
from collections.abc import Iterable, Iterator

from graftd_daemon.health.findings import Finding

# What tensors, arrays and plain containers are rebuilt with.
_ORDINARY = re.compile(
    r"collections\.(OrderedDict|Counter|defaultdict)|_codecs\.encode"
    r"|(builtins|__builtin__)\.(set|frozenset|bytearray|bytes|complex|dict|list|tuple|int|float)"
    r"|torch\.(\w+Storage|\w*Tensor|Size|device|per_(tensor|channel)_\w+|bool|(b?float|q?u?int|complex)\d\w*)"
    r"|torch\.(storage\.(Unt|T)ypedStorage|_utils\._rebuild_\w+|_tensor\._rebuild_from_type_v2)"
    r"|torch\.(serialization\._get_layout|nn\.parameter\.Parameter)"
    r"|numpy\.(ndarray|dtype|_?core\.multiarray\.(_reconstruct|scalar)|_?core\.numeric\._frombuffer)"
    # The index of every distributed checkpoint has these.
    r"|torch\.distributed\.checkpoint\.(filesystem\._StorageInfo|metadata\.(_MEM_FORMAT_ENCODING"
    r"|(Bytes|Chunk|Tensor)StorageMetadata|Metadata(Index)?|StorageMeta|TensorProperties))"
    r"|pathlib\.PosixPath"
)
_POWERFUL = re.compile(
    r"(^|\.)(os|posix|nt|subprocess|sys|socket|shutil|runpy|importlib|pty|ctypes|marshal|pickle"
    r"|_pickle|webbrowser|requests|httpx|urllib|http|httplib|commands|pip|code|pdb|bdb|timeit"
    r"|asyncio|multiprocessing|pkgutil|pydoc|cProfile|profile)\."
    r"|^(builtins|__builtin__)\.(eval|exec|execfile|compile|open|__import__|getattr|apply|breakpoint)\b"
    r"|^(_?operator\.(attrgetter|methodcaller)|types\.(Code|Function)Type|torch\.(hub\.|load$))"
)


def unusual(names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if not _ORDINARY.fullmatch(name))


def examine(names: Iterable[str]) -> Iterator[Finding]:
    for name in unusual(names):
        if _POWERFUL.search(name):
            text = f"an unsafe load would import {name}, with which a pickle can run any code"
            yield Finding("warning", "pickle", text)
