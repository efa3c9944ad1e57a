"""Every command as a method. Generated from the command table by `make generate`. Do not edit."""

import os
from collections.abc import Sequence
from typing import Any, Literal, cast

from graftd.api import results
from graftd_protocol import wire

DiskPath = str | os.PathLike[str]


def _text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _many(value: Any) -> Any:
    if isinstance(value, str) or not isinstance(value, Sequence):
        return None if value is None else [_text(value)]
    return [item for part in value for item in _many(part)]


class Methods:
    def _call(self, name: str, params: dict[str, Any]) -> Any:
        raise NotImplementedError

    def cat(self, path: str | None = None) -> results.Printed:
        """Print a value as Python would, or a directory as a dict.

        Only the elements that are shown are read.
        """
        return cast("results.Printed", self._call("cat", {"path": path}))

    def cd(self, path: str | None = None) -> results.Directory:
        """Change the current directory.

        Each client has its own, which follows the directory if anyone moves it.
        """
        return cast("results.Directory", self._call("cd", {"path": path}))

    def check(self, path: str | None = None, *, strict: bool = False) -> results.Health:
        """Look for damage: NaN and Inf, bad checksums, truncation, missing shards or layers.

        It also compares a model with its config, warns of weights that are all zero, and lists
        what an unsafe load of a pickle would import. It works on a file that will not open, and
        exits with 1 only for damage.
        """
        return cast("results.Health", self._call("check", {"path": path, "strict": strict}))

    def close(self, *, force: bool = False, if_revision: int | None = None) -> results.Result:
        """End the session for every client, and free its memory and files."""
        return cast(
            "results.Result", self._call("close", {"force": force, "ifRevision": if_revision})
        )

    def cp(
        self,
        sources: str | Sequence[str],
        destination: str,
        *,
        force: bool = False,
        recursive: bool = False,
        dry_run: bool = False,
        if_revision: int | None = None,
    ) -> results.Edited:
        """Copy nodes, from this checkpoint or from another.

        It takes no time or memory, and the copy is independent of the original when saved. A
        source written FILE::PATH is grafted from that file, whatever its format.
        """
        return cast(
            "results.Edited",
            self._call(
                "cp",
                {
                    "sources": _many(sources),
                    "destination": destination,
                    "force": force,
                    "recursive": recursive,
                    "dryRun": dry_run,
                    "ifRevision": if_revision,
                },
            ),
        )

    def device(
        self,
        path: str | None = None,
        device: str | None = None,
        *,
        dry_run: bool = False,
        if_revision: int | None = None,
    ) -> results.Devices:
        """Show or set the device that tensors are saved with.

        It needs no GPU and allocates nothing. To put tensors on a GPU, see `load`.
        """
        return cast(
            "results.Devices",
            self._call(
                "device",
                {"path": path, "device": device, "dryRun": dry_run, "ifRevision": if_revision},
            ),
        )

    def diff(
        self,
        other: DiskPath | None = None,
        path: str | None = None,
        *,
        atol: float = 0.0,
        rtol: float = 0.0,
        all: bool = False,
    ) -> results.Differences:
        """Show what changed from another checkpoint to this one, or else the unsaved changes.

        Renames are found by content. NaNs in the same place are equal. It exits with 1 if
        anything differs.
        """
        return cast(
            "results.Differences",
            self._call(
                "diff",
                {"other": _text(other), "path": path, "atol": atol, "rtol": rtol, "all": all},
            ),
        )

    def du(self, path: str | None = None) -> results.DiskUsage:
        """Show the bytes that each entry's tensors take, with shared bytes counted once.

        Unreachable bytes are the rest of a storage of which only a slice was saved. A save
        leaves them out.
        """
        return cast("results.DiskUsage", self._call("du", {"path": path}))

    def export(
        self,
        path: str,
        destination: DiskPath,
        *,
        dtype: str | None = None,
        shard: str | int | None = None,
        force: bool = False,
        format: str | None = None,
        lossy: bool = False,
        weights_only: bool = False,
        ignore_checksums: bool = False,
    ) -> results.Written:
        """Write a subtree to another file. The session stays as it is.

        A pickled module is written as its state dict.
        """
        return cast(
            "results.Written",
            self._call(
                "export",
                {
                    "path": path,
                    "destination": _text(destination),
                    "dtype": dtype,
                    "shard": shard,
                    "force": force,
                    "format": format,
                    "lossy": lossy,
                    "weightsOnly": weights_only,
                    "ignoreChecksums": ignore_checksums,
                },
            ),
        )

    def find(
        self,
        path: str | None = None,
        *,
        name: str | None = None,
        dtype: str | None = None,
        kind: Literal["directory", "tensor", "value"] | None = None,
        min_size: str | int | None = None,
        max_size: str | int | None = None,
        long: bool = False,
        limit: int | None = None,
    ) -> results.Matches:
        """Search at any depth by name, dtype or size."""
        return cast(
            "results.Matches",
            self._call(
                "find",
                {
                    "path": path,
                    "name": name,
                    "dtype": dtype,
                    "kind": kind,
                    "minSize": min_size,
                    "maxSize": max_size,
                    "long": long,
                    "limit": limit,
                },
            ),
        )

    def hash(self, path: str | None = None) -> results.Digests:
        """Print each tensor's SHA-256, which does not depend on the format or the layout.

        It is taken over the elements in row-major order, little-endian.
        """
        return cast("results.Digests", self._call("hash", {"path": path}))

    def heatmap(
        self,
        path: str,
        *,
        rows: int | None = None,
        columns: int | None = None,
        pool: Literal["absmax", "max", "mean", "min", "rms"] | None = None,
        min: float | None = None,
        max: float | None = None,
        output: DiskPath | None = None,
        force: bool = False,
        room: int | Sequence[int] | None = None,
    ) -> results.Heatmap:
        """Draw a tensor of any rank and size as a picture.

        Where it is larger than the picture, a cell shows the root mean square of its elements.
        A cell with even one NaN or Inf is marked.
        """
        return cast(
            "results.Heatmap",
            self._call(
                "heatmap",
                {
                    "path": path,
                    "rows": rows,
                    "columns": columns,
                    "pool": pool,
                    "min": min,
                    "max": max,
                    "output": _text(output),
                    "force": force,
                    "room": _many(room),
                },
            ),
        )

    def help(self, command: str | None = None) -> results.Help:
        """List the commands, or explain one."""
        return cast("results.Help", self._call("help", {"command": command}))

    def hist(
        self,
        path: str | None = None,
        *,
        bins: int | None = None,
        min: float | None = None,
        max: float | None = None,
        log: bool = False,
        output: DiskPath | None = None,
        force: bool = False,
    ) -> results.Histogram:
        """Draw the distribution of a tensor's values, or of all those in a directory."""
        return cast(
            "results.Histogram",
            self._call(
                "hist",
                {
                    "path": path,
                    "bins": bins,
                    "min": min,
                    "max": max,
                    "log": log,
                    "output": _text(output),
                    "force": force,
                },
            ),
        )

    def info(self, path: str | None = None) -> results.Summary:
        """Summarise the checkpoint: format, sizes, dtypes, devices, ties, classes and metadata."""
        return cast("results.Summary", self._call("info", {"path": path}))

    def load(self, path: str | None = None, *, to: str = "cpu") -> results.Residence:
        """Keep tensors resident, so that scripts get them without reading the disk.

        This is not an edit, and does not change the device that is saved. Computation on a
        resident tensor runs where it is.
        """
        return cast("results.Residence", self._call("load", {"path": path, "to": to}))

    def log(self) -> results.Log:
        """List everything that has been done in this session, oldest first, with its author."""
        return cast("results.Log", self._call("log", {}))

    def ls(
        self,
        path: str | None = None,
        *,
        long: bool = False,
        all: bool = False,
        itself: bool = False,
        prefix: str = "",
        offset: int = 0,
        limit: int | None = None,
    ) -> results.Listing:
        """List a directory, or what a pattern matches, in natural order."""
        return cast(
            "results.Listing",
            self._call(
                "ls",
                {
                    "path": path,
                    "long": long,
                    "all": all,
                    "itself": itself,
                    "prefix": prefix,
                    "offset": offset,
                    "limit": limit,
                },
            ),
        )

    def mv(
        self,
        sources: str | Sequence[str],
        destination: str,
        *,
        force: bool = False,
        dry_run: bool = False,
        if_revision: int | None = None,
    ) -> results.Edited:
        """Move or rename nodes.

        An existing directory receives each source under its own name, and a list receives it at
        its end. Entries keep their place in the file's order, and a state dict's `_metadata`
        follows.
        """
        return cast(
            "results.Edited",
            self._call(
                "mv",
                {
                    "sources": _many(sources),
                    "destination": destination,
                    "force": force,
                    "dryRun": dry_run,
                    "ifRevision": if_revision,
                },
            ),
        )

    def parameters(
        self, path: str | None = None, *, exclude: str | None = None, unique: bool = False
    ) -> results.Parameters:
        """Count the elements of every tensor below, buffers included."""
        return cast(
            "results.Parameters",
            self._call("parameters", {"path": path, "exclude": exclude, "unique": unique}),
        )

    def pwd(self, *, path: str | None = None) -> results.Directory:
        """Print the current directory."""
        return cast("results.Directory", self._call("pwd", {"path": path}))

    def redo(
        self, *, force: bool = False, dry_run: bool = False, if_revision: int | None = None
    ) -> results.Edited:
        """Make the last undone edit again."""
        return cast(
            "results.Edited",
            self._call("redo", {"force": force, "dryRun": dry_run, "ifRevision": if_revision}),
        )

    def reload(self, *, force: bool = False, if_revision: int | None = None) -> results.Edited:
        """Read the file again, and replay the unsaved edits on it.

        If one of them no longer fits, it is named and nothing changes. A session without
        unsaved edits follows its file by itself.
        """
        return cast(
            "results.Edited", self._call("reload", {"force": force, "ifRevision": if_revision})
        )

    def revert(
        self, *, force: bool = False, dry_run: bool = False, if_revision: int | None = None
    ) -> results.Edited:
        """Go back to the saved file. `undo` brings the edits back."""
        return cast(
            "results.Edited",
            self._call("revert", {"force": force, "dryRun": dry_run, "ifRevision": if_revision}),
        )

    def rm(
        self,
        *paths: str | Sequence[str],
        recursive: bool = False,
        dry_run: bool = False,
        if_revision: int | None = None,
    ) -> results.Edited:
        """Remove nodes, with all that is below them."""
        return cast(
            "results.Edited",
            self._call(
                "rm",
                {
                    "paths": _many(paths),
                    "recursive": recursive,
                    "dryRun": dry_run,
                    "ifRevision": if_revision,
                },
            ),
        )

    def salvage(
        self,
        destination: DiskPath,
        *,
        force: bool = False,
        format: str | None = None,
        lossy: bool = False,
    ) -> results.Salvaged:
        """Write the whole tensors of a truncated or damaged file to a new one, and list the lost.

        It works on a torch zip or safetensors file that will not open, and on any checkpoint
        that does. The damaged file is never changed.
        """
        return cast(
            "results.Salvaged",
            self._call(
                "salvage",
                {
                    "destination": _text(destination),
                    "force": force,
                    "format": format,
                    "lossy": lossy,
                },
            ),
        )

    def save(
        self,
        destination: DiskPath | None = None,
        *,
        force: bool = False,
        shard: str | int | None = None,
        format: str | None = None,
        lossy: bool = False,
        ignore_checksums: bool = False,
        if_revision: int | None = None,
    ) -> results.Saved:
        """Write the checkpoint, atomically: the old file stays whole whatever goes wrong.

        With DEST you move to that file's session. If all the unsaved edits were yours, the
        session that you leave goes back to its own file, as a step that can be undone.
        """
        return cast(
            "results.Saved",
            self._call(
                "save",
                {
                    "destination": _text(destination),
                    "force": force,
                    "shard": shard,
                    "format": format,
                    "lossy": lossy,
                    "ignoreChecksums": ignore_checksums,
                    "ifRevision": if_revision,
                },
            ),
        )

    def set(
        self,
        path: str,
        value: object,
        *,
        string: bool = False,
        dry_run: bool = False,
        if_revision: int | None = None,
    ) -> results.Edited:
        """Set every match to a literal.

        The old type is kept where it can hold the value: a float stays a float, a string a
        string and a NumPy scalar a NumPy scalar. A tensor keeps its dtype and shape, and is
        filled.
        """
        return cast(
            "results.Edited",
            self._call(
                "set",
                {
                    "path": path,
                    "value": wire.encode(value),
                    "string": string,
                    "dryRun": dry_run,
                    "ifRevision": if_revision,
                },
            ),
        )

    def shape(self, path: str) -> results.Shapes:
        """Print a tensor's shape."""
        return cast("results.Shapes", self._call("shape", {"path": path}))

    def stats(self, path: str | None = None) -> results.Measured:
        """Show each tensor's range, mean and spread, and count its zeros, NaN and Inf.

        Every element is read. The results are kept until the file changes, so asking again is
        free.
        """
        return cast("results.Measured", self._call("stats", {"path": path}))

    def status(self) -> results.Status:
        """List the unsaved changes, and the other files that they still need."""
        return cast("results.Status", self._call("status", {}))

    def tree(self, path: str | None = None, *, depth: int | None = None) -> results.Outline:
        """Draw the tree, with repeated layers folded into one."""
        return cast("results.Outline", self._call("tree", {"path": path, "depth": depth}))

    def undo(
        self, *, force: bool = False, dry_run: bool = False, if_revision: int | None = None
    ) -> results.Edited:
        """Take back the last edit.

        It works past a save until the session closes, since the old file is still held open.
        """
        return cast(
            "results.Edited",
            self._call("undo", {"force": force, "dryRun": dry_run, "ifRevision": if_revision}),
        )

    def unload(self, path: str | None = None) -> results.Residence:
        """Free resident tensors. At the root, also those that edits have since removed."""
        return cast("results.Residence", self._call("unload", {"path": path}))

    def where(self) -> results.Location:
        """Print the file that `save` writes."""
        return cast("results.Location", self._call("where", {}))

    def who(self) -> results.Company:
        """List the clients that have this checkpoint open."""
        return cast("results.Company", self._call("who", {}))
