"""A session as its user sees it, through the protocol alone, in lines that can be compared."""

import contextlib
import hashlib
import io
import os
import zipfile
from pathlib import Path

import h5py

from release.crashes import RECORDED_IN, files_in

_FIELDS = ("type", "op", "dtype", "shape", "device", "requiresGrad", "preview")
# Hidden entries that the release did not show. Their files are still compared once saved.
_LATER = ("/__generation_config__", "/__tokenizer_config__", "/__adapter_config__")


def _digest(content):
    return hashlib.sha256(content).hexdigest()[:16]


def tree(client):
    """Every node, hidden ones too, and then the bytes of each tensor in the file's order."""
    lines, is_onnx = [], client.do("info")["format"] == "onnx"
    later = (*_LATER, "/__metadata__") if is_onnx else _LATER

    def visit(entry):
        facts = [str(entry[field]) for field in _FIELDS if entry.get(field) is not None]
        lines.append(" ".join([entry["path"], *facts]))
        if entry["directory"] or entry["kind"] == "tensor":
            for child in client.do("ls", path=entry["path"], long=True, all=True)["entries"]:
                if child["path"] not in (entry["path"], *later):
                    visit(child)

    visit(client.do("ls", path="/", long=True, itself=True)["entries"][0])
    tensors = client.do("hash")["tensors"]
    return lines + [f"{t['path']} {t['key']} {t['sha256']!s:.16}" for t in tensors]


def _log(client):
    lines = []
    for entry in client.do("log")["entries"]:
        time = "" if entry["action"] == "reload" else f" at {entry['time']}"  # made on opening
        lines.append("{revision} {action} by {author}{}: {command}".format(time, **entry))
        lines += [f"  {effect}" for effect in entry["effects"]]
    return [line.replace(os.getcwd(), RECORDED_IN) for line in lines]


def difference(old, new):
    return [f"-{line}" for line in old if line not in new] + [
        f"+{line}" for line in new if line not in old
    ]


def _hdf5(content):
    def described(name, link):
        if not isinstance(link, h5py.HardLink):
            return lines.append(f"{name} {link.path}")
        item = file[name]
        values = (item.dtype, item.compression, item[()]) if isinstance(item, h5py.Dataset) else ()
        return lines.append(f"{name} {values} {dict(item.attrs)}")

    with h5py.File(io.BytesIO(content)) as file:
        lines = [str(dict(file.attrs))]
        file.visititems_links(described)
    return "\n".join(lines).encode()


def _essence(content, name):
    """A file's bytes; but what a library reads from it, where its version shapes those bytes."""
    if name.endswith(".h5"):
        return _hdf5(content)
    if name.endswith((".npz", ".keras")):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            return b"".join(n.encode() + _essence(archive.read(n), n) for n in archive.namelist())
    return content


def _distributed(folder):
    """Each save of a DCP folder has names of its own."""
    import torch
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
    from torch.utils._pytree import tree_flatten_with_path

    dcp_to_torch_save(folder, whole := io.BytesIO())
    leaves, _ = tree_flatten_with_path(torch.load(io.BytesIO(whole.getvalue())))
    return [f"{'/'.join(str(key.key) for key in path)} {value!r}" for path, value in leaves]


def saved(client, file):
    """Save in place, and describe each file whose name starts as the checkpoint's does."""
    client.do("save", lossy=True)  # some grafts bring values that only their own format holds
    if Path(file, ".metadata").exists():
        return _distributed(file)
    names = [str(path) for path in files_in(Path()) if str(path).startswith(file)]
    return [f"{name} {_digest(_essence(Path(name).read_bytes(), name))}" for name in names]


@contextlib.contextmanager
def session(daemon, file):
    with contextlib.closing(daemon.connect("tester")) as client:
        client.open(os.path.abspath(file))
        try:
            yield client
        finally:
            client.do("close", force=True)


def recovered(daemon, file):
    """The session that a journal brings back: as it is, at each step of undo, and saved."""
    with session(daemon, file) as client:
        status = client.do("status")
        seen = {"unsaved": status["unsaved"], "canRedo": status["canRedo"], "log": _log(client)}
        seen["tree"] = before = tree(client)
        seen["undo"] = []
        while client.do("status")["canUndo"]:
            client.do("undo", force=True)
            seen["undo"].append(difference(before, before := tree(client)))
        seen["unsavedAtStart"] = client.do("status")["unsaved"]
        for _ in seen["undo"]:
            client.do("redo", force=True)
        assert tree(client) == seen["tree"]
        seen["saved"] = saved(client, file)
    return seen


def replayed(daemon, file, script, recovered_tree):
    """The result of a script, with its tree as the difference from the journal's."""
    with session(daemon, file) as client:
        daemon.run(file, stdin=script)
        return {"tree": difference(recovered_tree, tree(client)), "saved": saved(client, file)}
