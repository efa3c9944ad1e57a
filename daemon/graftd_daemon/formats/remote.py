"""A checkpoint on a server, for the same readers that take one on disk."""

import posixpath
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING

from graftd_daemon.core import progress
from graftd_daemon.formats import side_files, signatures
from graftd_daemon.formats.api import Candidate, Outcome
from graftd_daemon.storage import places
from graftd_daemon.storage.sources import SourceFile
from graftd_protocol import urls
from graftd_protocol.units import listed

if TYPE_CHECKING:
    from graftd_daemon.storage.remote.files import Remote

_AT_ONCE = 8
# What to ask a web server for, since it does not list folders.
_ENTRY_FILES = (*signatures.HF_ENTRY_FILES, signatures.DCP_INDEX)
_MODULE_FILES = ("config.json", "model.safetensors", "pytorch_model.bin")
_COMPANIONS = (
    *("config.json", "generation_config.json", "adapter_config.json", "preprocessor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja"),
    *(side_files.MODULES, "sentence_bert_config.json", "config_sentence_transformers.json"),
)
_OTHER_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".tflite", ".h5")
_TRAINING = ("optimizer", "scheduler", "scaler", "sampler", "rng_state", "training_args")


class RemoteCandidate(Candidate):
    def __init__(self, path: str, remote: "Remote") -> None:
        super().__init__(path)
        self._remote = remote

    @cached_property
    def is_file(self) -> bool:
        return not self.path.endswith("/") and self._remote.find(self.path) is not None

    @property
    def is_optional_file(self) -> bool:
        return self._remote.find(self.path, is_guess=True) is not None

    @cached_property
    def is_folder(self) -> bool:
        return not self.is_file and bool(self.names)

    @property
    def exists(self) -> bool:
        return self.is_file or (urls.is_bucket(self.path) and self.is_folder)

    @cached_property
    def file(self) -> SourceFile:
        file = self._remote.find(self.path)
        if file is None:
            raise self._remote.missing(self.path)
        return file

    @cached_property
    def names(self) -> list[str]:
        names = [] if self.is_file else self._remote.names(self.path, _ENTRY_FILES)
        return sorted({name.rstrip("/") for name in names})

    def beside(self, path: str) -> "RemoteCandidate":
        return RemoteCandidate(path, self._remote)

    def map(self, work: Callable[[str], Outcome], names: Iterable[str]) -> list[Outcome]:
        job = progress.current()

        def run(name: str) -> Outcome:
            with job.running():
                job.advance()
                return work(name)

        with ThreadPoolExecutor(_AT_ONCE) as threads:
            return list(threads.map(run, names))

    def other_files(self, wanted: Callable[[str], bool]) -> dict[str, SourceFile]:
        """The model's own, without its weights in any other form, which subfolders often hold."""
        found = [n for n in self._remote.names(self.path, _COMPANIONS) if not n.startswith(".")]
        # A run resumes from a bucket, and needs these files, whose names end as weights' do.
        state = _TRAINING if urls.is_bucket(self.path) else ()
        names = [n for n in found if n.startswith(state) or not n.endswith(_OTHER_WEIGHTS)]
        names = [n for n in names if not n.endswith("/") and wanted(n)]
        modules = side_files.module_folders(self) if side_files.MODULES in names else []
        for module in modules:
            inner = self._remote.names(posixpath.join(self.path, module), _MODULE_FILES)
            names += [f"{module}/{name}" for name in inner if not name.endswith("/")]
        if left := [name for name in found if name.endswith("/") and name[:-1] not in modules]:
            progress.warn(f"these folders are not copied from the server: {listed(left)}")
        files = self.map(lambda name: self.beside(posixpath.join(self.path, name)).file, names)
        return dict(zip(names, files, strict=True))


def candidate_at(name: str) -> RemoteCandidate:
    with places.remote_extra():
        from graftd_daemon.storage.remote.files import Remote

        candidate = RemoteCandidate(name, Remote(name))
    if not candidate.is_folder:
        _ = candidate.file  # says why, if it is not there
    return candidate
