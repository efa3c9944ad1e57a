"""Every command as a method. Generated from the command table by `make generate`. Do not edit."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol, cast

from graftd.api import results
from graftd_protocol import wire

DiskPath = str | os.PathLike[str]


class HasStateDict(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...


Weights = Mapping[str, Any] | HasStateDict


def _text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _many(value: Any) -> Any:
    if isinstance(value, str) or not isinstance(value, Sequence):
        return None if value is None else [_text(value)]
    return [item for part in value for item in _many(part)]


class RunMethods:
    def _call(self, name: str, params: dict[str, Any]) -> Any:
        raise NotImplementedError

    def each(
        self,
        script: str | None = None,
        *,
        dry_run: bool = False,
        calls: results.MethodCall | Sequence[results.MethodCall] | None = None,
    ) -> results.EachReport:
        """Run a script on every checkpoint of a run, and report each outcome.

        FILE is a folder of checkpoints, a quoted glob, or several files. A checkpoint gets all
        of the script's edits or none, and one that fails does not stop the rest. What is saved
        cannot be undone, since the old files' space is freed at once. In a file's name,
        `{name}` and `{step}` are the checkpoint's. A script may hold Python, so the client runs
        it; a program without a client gives `calls`.
        """
        return cast(
            "results.EachReport",
            self._call("each", {"script": script, "dryRun": dry_run, "calls": _many(calls)}),
        )

    def table(
        self, *paths: str | Sequence[str], csv: bool = False, quick: bool = False
    ) -> results.RunTable:
        """Show a row for each checkpoint of a run: step, size, health and metrics.

        FILE is a folder of checkpoints, a quoted glob, or several files. Health takes reading
        every byte, once for each version of a file. A checkpoint that cannot be read is a row
        that says so.
        """
        return cast(
            "results.RunTable",
            self._call("table", {"paths": _many(paths), "csv": csv, "quick": quick}),
        )

    def timeline(
        self,
        path: str | None = None,
        *,
        follow: bool = False,
        tensors: bool = False,
        output: DiskPath | None = None,
        force: bool = False,
        unless: str | None = None,
    ) -> results.Timeline:
        """Show each layer's norm and change through a run, and name the first NaN or jump.

        FILE is a folder of checkpoints, a quoted glob, or several files. Figures are kept on
        disk, so a new checkpoint costs only its own scan. It exits with 1 if it finds a NaN, an
        Inf or a jump. With `--follow` one call leaves out what is still being written, and the
        client calls again.
        """
        return cast(
            "results.Timeline",
            self._call(
                "timeline",
                {
                    "path": path,
                    "follow": follow,
                    "tensors": tensors,
                    "output": _text(output),
                    "force": force,
                    "unless": unless,
                },
            ),
        )


class Methods(RunMethods):
    def add_tokens(
        self,
        *tokens: str | Sequence[str],
        special: bool = False,
        init: Literal["mean", "pieces"] = "mean",
        no_follow: bool = False,
        dry_run: bool = False,
        if_revision: int | None = None,
    ) -> results.AddedTokens:
        """Add tokens to the tokenizer, the embedding, the head and the config, as one edit.

        Old tokens keep their ids and their rows. A table that is padded grows only when it is
        full.
        """
        return cast(
            "results.AddedTokens",
            self._call(
                "add-tokens",
                {
                    "tokens": _many(tokens),
                    "special": special,
                    "init": init,
                    "noFollow": no_follow,
                    "dryRun": dry_run,
                    "ifRevision": if_revision,
                },
            ),
        )

    def avg(
        self,
        *files: DiskPath | Sequence[DiskPath],
        weights: float | Sequence[float] | None = None,
        path: str | None = None,
        force: bool = False,
        dry_run: bool = False,
        if_revision: int | None = None,
    ) -> results.Mean:
        """Average this checkpoint's floating-point tensors with those of others.

        Sums are in float64, and weights are divided by their total. Integers, plain values and
        optimizer state stay as they are.
        """
        return cast(
            "results.Mean",
            self._call(
                "avg",
                {
                    "files": _many(files),
                    "weights": _many(weights),
                    "path": path,
                    "force": force,
                    "dryRun": dry_run,
                    "ifRevision": if_revision,
                },
            ),
        )

    def bypass(
        self,
        *paths: str | Sequence[str],
        from_: str | Sequence[str] = (),
        force: bool = False,
        dry_run: bool = False,
        if_revision: int | None = None,
    ) -> results.Edited:
        """Cut out nodes or scopes, and join their data input to their consumers.

        The data input is the one that can match the output's shape and dtype. Nodes that only
        the cut used go with it.
        """
        return cast(
            "results.Edited",
            self._call(
                "bypass",
                {
                    "paths": _many(paths),
                    "from": _many(from_),
                    "force": force,
                    "dryRun": dry_run,
                    "ifRevision": if_revision,
                },
            ),
        )

    def cast(
        self,
        path: str,
        dtype: str,
        *,
        no_follow: bool = False,
        dry_run: bool = False,
        if_revision: int | None = None,
    ) -> results.Edited:
        """Convert tensors to another dtype, and report values that overflow it.

        In a directory or a pattern, floats become floats and integers become integers; the rest
        and an optimizer's step counts are left alone. So are its moments, in a cast to float16
        or float8, unless PATH lies in it; what llama.cpp reads only as float32; and a graph's
        constants that the dtype cannot hold. A tensor named by itself is converted as told.
        """
        return cast(
            "results.Edited",
            self._call(
                "cast",
                {
                    "path": path,
                    "dtype": dtype,
                    "noFollow": no_follow,
                    "dryRun": dry_run,
                    "ifRevision": if_revision,
                },
            ),
        )

    def cat(
        self, path: str | None = None, *more: str | Sequence[str], width: int | None = None
    ) -> results.Printed:
        """Print a value as Python would, or a directory as a dict.

        Only the elements that are shown are read.
        """
        return cast(
            "results.Printed",
            self._call("cat", {"path": path, "more": _many(more), "width": width}),
        )

    def cd(self, path: str | None = None) -> results.Directory:
        """Change the current directory.

        Each client has its own, which follows the directory if anyone moves it.
        """
        return cast("results.Directory", self._call("cd", {"path": path}))

    def check(
        self,
        path: str | None = None,
        *,
        strict: bool = False,
        raw: bool = False,
        whole: bool = False,
    ) -> results.Health:
        """Look for damage: NaN and Inf, bad checksums, truncation, missing shards or layers.

        It holds a model's keys and shapes against its architecture, reads the other files of
        its folder, warns of weights that are all zero, and lists what an unsafe load of a
        pickle would import. It works on a file that will not open. It exits with 1 only for
        damage, and with 2 for a format that graftd does not read.
        """
        return cast(
            "results.Health",
            self._call("check", {"path": path, "strict": strict, "raw": raw, "whole": whole}),
        )

    def close(self, *, force: bool = False, if_revision: int | None = None) -> results.Result:
        """End the session for every client, and free its memory and files.

        It also works on a file that has been deleted.
        """
        return cast(
            "results.Result", self._call("close", {"force": force, "ifRevision": if_revision})
        )

    def compare(
        self,
        other: DiskPath | None = None,
        *,
        input: DiskPath | Sequence[DiskPath] = (),
        value: str | Sequence[str] = (),
        output: str | Sequence[str] = (),
        seed: int = 0,
        pixels: Literal["byte", "caffe", "imagenet", "signed", "unit"] = "unit",
        labels: DiskPath | None = None,
        top: int = 5,
        atol: float = 1e-06,
        rtol: float = 1e-05,
        text: str | None = None,
        file: DiskPath | None = None,
        window: int | None = None,
        tokenizer: DiskPath | None = None,
    ) -> results.Outcomes:
        """Run the edited model or graph and the saved one, or another, on the same input.

        A model folder runs in transformers, as for `eval`: on a text, or on an image, a
        recording or arrays. A graph runs on the CPU in TensorFlow or onnxruntime, and its
        inputs that are not given are random, from the seed.
        """
        return cast(
            "results.Outcomes",
            self._call(
                "compare",
                {
                    "other": _text(other),
                    "input": _many(input),
                    "value": _many(value),
                    "output": _many(output),
                    "seed": seed,
                    "pixels": pixels,
                    "labels": _text(labels),
                    "top": top,
                    "atol": atol,
                    "rtol": rtol,
                    "text": text,
                    "file": _text(file),
                    "window": window,
                    "tokenizer": _text(tokenizer),
                },
            ),
        )

    def concat(
        self,
        sources: str | Sequence[str],
        destination: str,
        *,
        dim: int = 0,
        groups: int = 1,
        keep: bool = False,
        no_follow: bool = False,
        dry_run: bool = False,
        if_revision: int | None = None,
    ) -> results.Edited:
        """Join tensors into one, which takes their place. It is the inverse of `split`."""
        return cast(
            "results.Edited",
            self._call(
                "concat",
                {
                    "sources": _many(sources),
                    "destination": destination,
                    "dim": dim,
                    "groups": groups,
                    "keep": keep,
                    "noFollow": no_follow,
                    "dryRun": dry_run,
                    "ifRevision": if_revision,
                },
            ),
        )

    def cp(
        self,
        sources: str | Sequence[str],
        destination: str,
        *,
        force: bool = False,
        recursive: bool = False,
        insert: bool = False,
        no_follow: bool = False,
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
                    "insert": insert,
                    "noFollow": no_follow,
                    "dryRun": dry_run,
                    "ifRevision": if_revision,
                },
            ),
        )

    def dequantize(
        self,
        path: str | None = None,
        *,
        dtype: str | None = None,
        no_follow: bool = False,
        dry_run: bool = False,
        if_revision: int | None = None,
    ) -> results.Edited:
        """Turn quantized weights into plain ones: codes and scales become one `weight`.

        The config follows, as does a GGUF file's type.
        """
        return cast(
            "results.Edited",
            self._call(
                "dequantize",
                {
                    "path": path,
                    "dtype": dtype,
                    "noFollow": no_follow,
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
        other: DiskPath | Weights | None = None,
        path: str | None = None,
        *,
        atol: float = 0.0,
        rtol: float = 0.0,
        all: bool = False,
        raw: bool = False,
        sort: Literal["cos", "count", "max", "name", "nan", "rel", "size"] | None = None,
        top: int | None = None,
        map: bool = False,
    ) -> results.Differences:
        """Show what changed from another checkpoint to this one, or else the unsaved changes.

        Renames are found by content. NaNs in the same place are equal. Of two model folders,
        the other files are compared too, such as the tokenizer. It exits with 1 if anything
        differs. --top alone ranks by rel, the norm of the change over that of the old tensor.
        """
        return cast(
            "results.Differences",
            self._call(
                "diff",
                {
                    "other": _text(other),
                    "path": path,
                    "atol": atol,
                    "rtol": rtol,
                    "all": all,
                    "raw": raw,
                    "sort": sort,
                    "top": top,
                    "map": map,
                },
            ),
        )

    def du(
        self,
        path: str | None = None,
        *,
        sort: Literal["absmax", "count", "name", "nan", "size", "std"] | None = None,
        top: int | None = None,
        kinds: bool = False,
    ) -> results.DiskUsage:
        """Show the bytes that each entry's tensors take, with shared bytes counted once.

        Unreachable bytes are the rest of a storage of which only a slice was saved. A save
        leaves them out. --top and --kinds alone rank by size.
        """
        return cast(
            "results.DiskUsage",
            self._call("du", {"path": path, "sort": sort, "top": top, "kinds": kinds}),
        )

    def dynamic_batch(
        self,
        *inputs: str | Sequence[str],
        name: str = "batch",
        force: bool = False,
        dry_run: bool = False,
        if_revision: int | None = None,
    ) -> results.Edited:
        """Let a graph that has a fixed batch size take any.

        The inputs' first size is opened. Reshapes to the old size and the outputs' shapes
        follow.
        """
        return cast(
            "results.Edited",
            self._call(
                "dynamic-batch",
                {
                    "inputs": _many(inputs),
                    "name": name,
                    "force": force,
                    "dryRun": dry_run,
                    "ifRevision": if_revision,
                },
            ),
        )

    def eval(
        self,
        *,
        text: str | None = None,
        file: DiskPath | None = None,
        generate: int = 0,
        window: int | None = None,
        tokenizer: DiskPath | None = None,
    ) -> results.Evaluated:
        """Run the language model on a text, unsaved edits included, and give its perplexity.

        It runs in transformers, on the device where its tensors are resident. Those that are
        not resident are loaded, and stay for the next run.
        """
        return cast(
            "results.Evaluated",
            self._call(
                "eval",
                {
                    "text": text,
                    "file": _text(file),
                    "generate": generate,
                    "window": window,
                    "tokenizer": _text(tokenizer),
                },
            ),
        )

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
        flat: bool = False,
        dry_run: bool = False,
        like: DiskPath | None = None,
        pairs: DiskPath | None = None,
        accept: bool = False,
    ) -> results.Exported:
        """Write a subtree to another file. The session stays as it is.

        A pickled module is written as its state dict. With `--like`, a folder also gets BASE's
        config and tokenizer, and nothing is written if a tensor would be missing or left over.
        """
        return cast(
            "results.Exported",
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
                    "flat": flat,
                    "dryRun": dry_run,
                    "like": _text(like),
                    "pairs": _text(pairs),
                    "accept": accept,
                },
            ),
        )

    def extract_lora(
        self,
        base: DiskPath,
        destination: DiskPath,
        *,
        rank: int,
        path: str | None = None,
        force: bool = False,
    ) -> results.ExtractedAdapter:
        """Write this model's difference from BASE as a PEFT adapter. The session stays as it is.

        It reports the share of the difference that the adapter captures, and names what a LoRA
        cannot hold, such as norms and biases.
        """
        return cast(
            "results.ExtractedAdapter",
            self._call(
                "extract-lora",
                {
                    "base": _text(base),
                    "destination": _text(destination),
                    "rank": rank,
                    "path": path,
                    "force": force,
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
        """Search at any depth by name, dtype or size.

        In a graph, the name of a value finds the node that gives it.
        """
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

    def fit(
        self,
        reference: DiskPath | Weights,
        path: str | None = None,
        *,
        apply: bool = False,
        pairs: DiskPath | None = None,
        accept: bool = False,
        raw: bool = False,
        no_follow: bool = False,
        dry_run: bool = False,
        if_revision: int | None = None,
    ) -> results.Fit:
        """List the keys that are missing, unexpected or misshapen for a model, and propose
        changes.

        A rename is sure if it has no rival and keeps the layer numbers. It also converts
        Megatron's, Meta's, Flax's and Keras's layouts, and fuses or splits experts. It exits
        with 1 unless the checkpoint fits.
        """
        return cast(
            "results.Fit",
            self._call(
                "fit",
                {
                    "reference": _text(reference),
                    "path": path,
                    "apply": apply,
                    "pairs": _text(pairs),
                    "accept": accept,
                    "raw": raw,
                    "noFollow": no_follow,
                    "dryRun": dry_run,
                    "ifRevision": if_revision,
                },
            ),
        )

    def graph(
        self,
        path: str | None = None,
        *,
        depth: int | None = None,
        all: bool = False,
        connections: bool = False,
        dot: bool = False,
    ) -> results.Drawing:
        """Draw a scope, or a node's neighbourhood.

        Data flows downward. Constants are named beside the node that reads them.
        """
        return cast(
            "results.Drawing",
            self._call(
                "graph",
                {"path": path, "depth": depth, "all": all, "connections": connections, "dot": dot},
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
        raw: bool = False,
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
                    "raw": raw,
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
        raw: bool = False,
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
                    "raw": raw,
                },
            ),
        )

    def info(self, path: str | None = None, *, raw: bool = False) -> results.Summary:
        """Summarise the checkpoint: format, sizes, dtypes, devices, ties, classes and metadata.

        Of a graph, it also shows the inputs, outputs, operator sets and IR version.
        """
        return cast("results.Summary", self._call("info", {"path": path, "raw": raw}))

    def link(
        self,
        optimizer: str,
        *patterns: str | Sequence[str],
        as_written: bool = False,
        store: bool = False,
        dry_run: bool = False,
        if_revision: int | None = None,
    ) -> results.Linked:
        """Say which parameters an optimizer holds, where the file cannot show it, so that it
        follows.

        A pattern may match more than its group holds, if order and shape settle the rest. The
        link lasts until the next save, or with --store for good.
        """
        return cast(
            "results.Linked",
            self._call(
                "link",
                {
                    "optimizer": optimizer,
                    "patterns": _many(patterns),
                    "asWritten": as_written,
                    "store": store,
                    "dryRun": dry_run,
                    "ifRevision": if_revision,
                },
            ),
        )

    def load(
        self, path: str | None = None, *, to: str = "cpu", uuid: str | None = None
    ) -> results.Residence:
        """Keep tensors resident, so that scripts get them without reading the disk.

        This is not an edit, and does not change the device that is saved. Scans of a resident
        tensor run where it is.
        """
        return cast("results.Residence", self._call("load", {"path": path, "to": to, "uuid": uuid}))

    def log(self, *, script: bool = False) -> results.Log:
        """List everything that has been done in this session, oldest first, with its author."""
        return cast("results.Log", self._call("log", {"script": script}))

    def lr(
        self,
        value: float | None = None,
        *,
        scale: float | None = None,
        dry_run: bool = False,
        if_revision: int | None = None,
    ) -> results.LearningRates:
        """Show each optimizer group's learning rate, or change the rates so that they last.

        VALUE becomes the first group's current rate. The other groups, of every optimizer, and
        the whole schedule are scaled by the same factor. It warns of a scheduler that it does
        not know.
        """
        return cast(
            "results.LearningRates",
            self._call(
                "lr", {"value": value, "scale": scale, "dryRun": dry_run, "ifRevision": if_revision}
            ),
        )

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
        sort: Literal["absmax", "count", "name", "nan", "size", "std"] | None = None,
        top: int | None = None,
    ) -> results.Listing:
        """List a directory, or what a pattern matches, in natural order.

        --sort ranks a directory by all the tensors below it. --top alone ranks by size.
        """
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
                    "sort": sort,
                    "top": top,
                },
            ),
        )

    def merge(
        self,
        *files: DiskPath | Sequence[DiskPath],
        method: Literal["dare", "dare-ties", "linear", "slerp", "task", "ties"] = "linear",
        base: DiskPath | None = None,
        weights: float | str | Sequence[float | str] | None = None,
        density: float | str | Sequence[float | str] | None = None,
        t: float | str | Sequence[float | str] | None = None,
        seed: int | None = None,
        path: str | None = None,
        force: bool = False,
        no_follow: bool = False,
        dry_run: bool = False,
        if_revision: int | None = None,
    ) -> results.MergedModels:
        """Merge other models into this one, which is the first. Results are mergekit's.

        A weight, the density and `--t` can vary from the first layer to the last, as in
        0:0.5:1. Quantized weights are decoded. Integers and optimizer state stay as they are.
        """
        return cast(
            "results.MergedModels",
            self._call(
                "merge",
                {
                    "files": _many(files),
                    "method": method,
                    "base": _text(base),
                    "weights": _many(weights),
                    "density": density,
                    "t": t,
                    "seed": seed,
                    "path": path,
                    "force": force,
                    "noFollow": no_follow,
                    "dryRun": dry_run,
                    "ifRevision": if_revision,
                },
            ),
        )

    def merge_lora(
        self,
        adapter: DiskPath,
        *,
        path: str | None = None,
        scale: float = 1.0,
        no_follow: bool = False,
        dry_run: bool = False,
        if_revision: int | None = None,
    ) -> results.Merged:
        """Fold a LoRA or DoRA adapter into the weights, as PEFT and diffusers do.

        Tensors and tokens that the adapter holds whole, such as a trained head, replace this
        checkpoint's. A quantized model is dequantized first. An adapter key that fits nothing
        is an error, and so is any other kind of adapter.
        """
        return cast(
            "results.Merged",
            self._call(
                "merge-lora",
                {
                    "adapter": _text(adapter),
                    "path": path,
                    "scale": scale,
                    "noFollow": no_follow,
                    "dryRun": dry_run,
                    "ifRevision": if_revision,
                },
            ),
        )

    def mv(
        self,
        sources: str | Sequence[str],
        destination: str,
        *,
        force: bool = False,
        no_follow: bool = False,
        dry_run: bool = False,
        if_revision: int | None = None,
    ) -> results.Edited:
        """Move or rename nodes.

        An existing directory receives each source under its own name, and a list receives it at
        its end. Entries keep their place in the file's order, and a state dict's `_metadata`
        follows. In an ONNX model it also renames a value, such as an output of the graph.
        """
        return cast(
            "results.Edited",
            self._call(
                "mv",
                {
                    "sources": _many(sources),
                    "destination": destination,
                    "force": force,
                    "noFollow": no_follow,
                    "dryRun": dry_run,
                    "ifRevision": if_revision,
                },
            ),
        )

    def node(self, path: str) -> results.GraphNode:
        """Show a node's operation, inputs, consumers, attributes, dtype and shape."""
        return cast("results.GraphNode", self._call("node", {"path": path}))

    def parameters(
        self,
        path: str | None = None,
        *,
        exclude: str | None = None,
        unique: bool = False,
        raw: bool = False,
    ) -> results.Parameters:
        """Count the elements of every tensor below, buffers included."""
        return cast(
            "results.Parameters",
            self._call(
                "parameters", {"path": path, "exclude": exclude, "unique": unique, "raw": raw}
            ),
        )

    def prune(
        self,
        *outputs: str | Sequence[str],
        dtype: str | None = None,
        shape: str | None = None,
        dry_run: bool = False,
        if_revision: int | None = None,
    ) -> results.Edited:
        """Keep only what these outputs need.

        In an ONNX model they become its outputs; --dtype and --shape declare any that are
        unknown.
        """
        return cast(
            "results.Edited",
            self._call(
                "prune",
                {
                    "outputs": _many(outputs),
                    "dtype": dtype,
                    "shape": shape,
                    "dryRun": dry_run,
                    "ifRevision": if_revision,
                },
            ),
        )

    def pwd(self, *, path: str | None = None) -> results.Directory:
        """Print the current directory."""
        return cast("results.Directory", self._call("pwd", {"path": path}))

    def quantize(
        self,
        path: str | None = None,
        *,
        scheme: Literal["fp8", "q4_0", "q8_0"],
        block: int | None = None,
        skip: str | Sequence[str] = (),
        no_follow: bool = False,
        dry_run: bool = False,
        if_revision: int | None = None,
    ) -> results.Edited:
        """Round weights to block float8, or in a GGUF file to Q8_0 or Q4_0.

        Float8 is for linear layers and experts, and leaves embeddings, routers and the head.
        GGUF's types are for every matrix that llama.cpp does not need in float32. The config
        follows, as does a GGUF file's type.
        """
        return cast(
            "results.Edited",
            self._call(
                "quantize",
                {
                    "path": path,
                    "scheme": scheme,
                    "block": block,
                    "skip": _many(skip),
                    "noFollow": no_follow,
                    "dryRun": dry_run,
                    "ifRevision": if_revision,
                },
            ),
        )

    def reclass(
        self, old: str, new: str, *, dry_run: bool = False, if_revision: int | None = None
    ) -> results.Edited:
        """Rename a pickled class, or the module that it is imported from."""
        return cast(
            "results.Edited",
            self._call(
                "reclass", {"old": old, "new": new, "dryRun": dry_run, "ifRevision": if_revision}
            ),
        )

    def recover(self, host: str | None = None, *, if_revision: int | None = None) -> results.Edited:
        """Bring back the unsaved edits that a daemon on another machine left.

        Opening a file does this too. HOST is for edits that were made on another file at this
        path, or whose daemon is not known to have ended.
        """
        return cast(
            "results.Edited", self._call("recover", {"host": host, "ifRevision": if_revision})
        )

    def redo(
        self, *, force: bool = False, dry_run: bool = False, if_revision: int | None = None
    ) -> results.Edited:
        """Make the last undone edit again."""
        return cast(
            "results.Edited",
            self._call("redo", {"force": force, "dryRun": dry_run, "ifRevision": if_revision}),
        )

    def reindex(self, *, dry_run: bool = False, force: bool = False) -> results.Reindexed:
        """Rebuild a folder's shard index from the shards that are there.

        It works on a folder that will not open, and writes only the index. It refuses a key
        that is in two shards, shards of two sets, and a gap in their numbers.
        """
        return cast("results.Reindexed", self._call("reindex", {"dryRun": dry_run, "force": force}))

    def reload(self, *, force: bool = False, if_revision: int | None = None) -> results.Edited:
        """Read the file again, and replay the unsaved edits on it.

        If one of them no longer fits, it is named and nothing changes. A session without
        unsaved edits follows its file by itself.
        """
        return cast(
            "results.Edited", self._call("reload", {"force": force, "ifRevision": if_revision})
        )

    def rename(
        self,
        regex: str,
        replacement: str,
        path: str | None = None,
        *,
        no_follow: bool = False,
        dry_run: bool = False,
        if_revision: int | None = None,
    ) -> results.Renamed:
        """Replace text in keys, at any depth.

        It sees each key as the framework spells it, such as `layer1.0.conv1.weight`, or with
        slashes in TensorFlow. Keys keep their order.
        """
        return cast(
            "results.Renamed",
            self._call(
                "rename",
                {
                    "regex": regex,
                    "replacement": replacement,
                    "path": path,
                    "noFollow": no_follow,
                    "dryRun": dry_run,
                    "ifRevision": if_revision,
                },
            ),
        )

    def replace(
        self,
        node: str,
        *,
        const: object = None,
        placeholder: bool = False,
        dtype: str | None = None,
        shape: str | None = None,
        force: bool = False,
        dry_run: bool = False,
        if_revision: int | None = None,
    ) -> results.Edited:
        """Turn a node into a constant or a placeholder.

        It keeps its name, dtype and shape, and one number fills the whole shape. Nodes that
        only it used are removed.
        """
        return cast(
            "results.Edited",
            self._call(
                "replace",
                {
                    "node": node,
                    "const": wire.encode(const),
                    "placeholder": placeholder,
                    "dtype": dtype,
                    "shape": shape,
                    "force": force,
                    "dryRun": dry_run,
                    "ifRevision": if_revision,
                },
            ),
        )

    def reshape(
        self,
        path: str,
        *shape: int | str | Sequence[int | str],
        no_follow: bool = False,
        dry_run: bool = False,
        if_revision: int | None = None,
    ) -> results.Edited:
        """Give a tensor another shape with the same elements, in row-major order."""
        return cast(
            "results.Edited",
            self._call(
                "reshape",
                {
                    "path": path,
                    "shape": _many(shape),
                    "noFollow": no_follow,
                    "dryRun": dry_run,
                    "ifRevision": if_revision,
                },
            ),
        )

    def resize(
        self,
        path: str,
        rows: int,
        *,
        init: Literal["mean", "random", "repeat", "zeros"] = "mean",
        force: bool = False,
        dim: int | None = None,
        seed: int = 0,
        bias: Literal["follow", "keep"] | None = None,
        no_follow: bool = False,
        dry_run: bool = False,
        if_revision: int | None = None,
    ) -> results.Edited:
        """Add rows or channels to a layer, or drop its last ones. The old ones stay bit-exact.

        Its bias follows, and for a table of tokens so do the head and the config's
        `vocab_size`.
        """
        return cast(
            "results.Edited",
            self._call(
                "resize",
                {
                    "path": path,
                    "rows": rows,
                    "init": init,
                    "force": force,
                    "dim": dim,
                    "seed": seed,
                    "bias": bias,
                    "noFollow": no_follow,
                    "dryRun": dry_run,
                    "ifRevision": if_revision,
                },
            ),
        )

    def revert(
        self, *, force: bool = False, dry_run: bool = False, if_revision: int | None = None
    ) -> results.Edited:
        """Go back to the saved file. `undo` brings the edits back."""
        return cast(
            "results.Edited",
            self._call("revert", {"force": force, "dryRun": dry_run, "ifRevision": if_revision}),
        )

    def rewire(
        self,
        node: str,
        index: int,
        source: str,
        *,
        force: bool = False,
        dry_run: bool = False,
        if_revision: int | None = None,
    ) -> results.Edited:
        """Feed one input of a node from another source.

        A cycle, another dtype or a shape that is known to differ is refused.
        """
        return cast(
            "results.Edited",
            self._call(
                "rewire",
                {
                    "node": node,
                    "index": index,
                    "source": source,
                    "force": force,
                    "dryRun": dry_run,
                    "ifRevision": if_revision,
                },
            ),
        )

    def rm(
        self,
        *paths: str | Sequence[str],
        recursive: bool = False,
        renumber: bool = False,
        no_follow: bool = False,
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
                    "renumber": renumber,
                    "noFollow": no_follow,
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

        It works on a torch or safetensors file that will not open, and on any checkpoint that
        does. The damaged file is never changed.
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
        dry_run: bool = False,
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
                    "dryRun": dry_run,
                    "ifRevision": if_revision,
                },
            ),
        )

    def set(
        self,
        path: str,
        value: object = ...,
        *,
        string: bool = False,
        from_: DiskPath | None = None,
        dry_run: bool = False,
        if_revision: int | None = None,
    ) -> results.Edited:
        """Set every match to a literal, or to the text of a file.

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
                    "value": value if value is ... else wire.encode(value),
                    "string": string,
                    "from": _text(from_),
                    "dryRun": dry_run,
                    "ifRevision": if_revision,
                },
            ),
        )

    def shape(self, path: str) -> results.Shapes:
        """Print a tensor's shape."""
        return cast("results.Shapes", self._call("shape", {"path": path}))

    def slice(
        self,
        path: str,
        index: str | None = None,
        *,
        heads: int | None = None,
        no_follow: bool = False,
        dry_run: bool = False,
        if_revision: int | None = None,
    ) -> results.Edited:
        """Keep part of a tensor. The rest is left out of the saved file.

        The index of a layer is that of its weight, of an attention layer it counts heads, and
        of a mixture it counts experts. The bias follows if PATH is the layer or the index has a
        list.
        """
        return cast(
            "results.Edited",
            self._call(
                "slice",
                {
                    "path": path,
                    "index": index,
                    "heads": heads,
                    "noFollow": no_follow,
                    "dryRun": dry_run,
                    "ifRevision": if_revision,
                },
            ),
        )

    def split(
        self,
        path: str,
        *destinations: str | Sequence[str],
        sizes: int | Sequence[int] | None = None,
        dim: int = 0,
        groups: int = 1,
        keep: bool = False,
        no_follow: bool = False,
        dry_run: bool = False,
        if_revision: int | None = None,
    ) -> results.Edited:
        """Cut a tensor into parts, which take its place.

        By default the parts lie one after another, as in QQQKKKVVV. With `--groups 3` they
        alternate, as in QKVQKVQKV. A pattern that every name starts with repeats the edit for
        each match.
        """
        return cast(
            "results.Edited",
            self._call(
                "split",
                {
                    "path": path,
                    "destinations": _many(destinations),
                    "sizes": _many(sizes),
                    "dim": dim,
                    "groups": groups,
                    "keep": keep,
                    "noFollow": no_follow,
                    "dryRun": dry_run,
                    "ifRevision": if_revision,
                },
            ),
        )

    def stats(
        self,
        path: str | None = None,
        *more: str | Sequence[str],
        raw: bool = False,
        sort: Literal[
            "absmax", "count", "max", "mean", "min", "name", "nan", "size", "std", "zeros"
        ]
        | None = None,
        top: int | None = None,
    ) -> results.Measured:
        """Show each tensor's range, mean and spread, and count its zeros, NaN and Inf.

        Every element is read. The results are kept until the file changes, so asking again is
        free. --top alone ranks by absmax.
        """
        return cast(
            "results.Measured",
            self._call(
                "stats", {"path": path, "more": _many(more), "raw": raw, "sort": sort, "top": top}
            ),
        )

    def status(self) -> results.Status:
        """List the unsaved changes, and the other files that they still need."""
        return cast("results.Status", self._call("status", {}))

    def tensorboard(
        self, logdir: DiskPath, path: str | None = None, *, histograms: bool = False, step: int = 0
    ) -> results.EventFile:
        """Write an event file of the graph, or of any checkpoint's weight histograms."""
        return cast(
            "results.EventFile",
            self._call(
                "tensorboard",
                {"logdir": _text(logdir), "path": path, "histograms": histograms, "step": step},
            ),
        )

    def tie(
        self,
        source: str,
        *destinations: str | Sequence[str],
        no_follow: bool = False,
        dry_run: bool = False,
        if_revision: int | None = None,
    ) -> results.Edited:
        """Make several names one tensor, stored once and edited together."""
        return cast(
            "results.Edited",
            self._call(
                "tie",
                {
                    "source": source,
                    "destinations": _many(destinations),
                    "noFollow": no_follow,
                    "dryRun": dry_run,
                    "ifRevision": if_revision,
                },
            ),
        )

    def transpose(
        self,
        path: str,
        *axes: int | str | Sequence[int | str],
        no_follow: bool = False,
        dry_run: bool = False,
        if_revision: int | None = None,
    ) -> results.Edited:
        """Swap or permute a tensor's axes. A matrix needs none named."""
        return cast(
            "results.Edited",
            self._call(
                "transpose",
                {
                    "path": path,
                    "axes": _many(axes),
                    "noFollow": no_follow,
                    "dryRun": dry_run,
                    "ifRevision": if_revision,
                },
            ),
        )

    def tree(
        self, path: str | None = None, *, depth: int | None = None, raw: bool = False
    ) -> results.Outline:
        """Draw the tree, with repeated layers folded into one."""
        return cast(
            "results.Outline", self._call("tree", {"path": path, "depth": depth, "raw": raw})
        )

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

    def untie(
        self,
        path: str,
        *,
        no_follow: bool = False,
        dry_run: bool = False,
        if_revision: int | None = None,
    ) -> results.Edited:
        """Give tied tensors values of their own.

        In a Hugging Face folder it also takes the name of a tied head that the file leaves out.
        """
        return cast(
            "results.Edited",
            self._call(
                "untie",
                {"path": path, "noFollow": no_follow, "dryRun": dry_run, "ifRevision": if_revision},
            ),
        )

    def unwrap(
        self,
        path: str | None = None,
        *,
        no_follow: bool = False,
        dry_run: bool = False,
        if_revision: int | None = None,
    ) -> results.Renamed:
        """Drop what DataParallel, torch.compile and FSDP add to keys: `module`, `_orig_mod` and so
        on.

        They go as whole segments, wherever they stand before a key's last. A pickled wrapper is
        replaced by its module. An AveragedModel keeps its own `module`, unless PATH names it.
        """
        return cast(
            "results.Renamed",
            self._call(
                "unwrap",
                {"path": path, "noFollow": no_follow, "dryRun": dry_run, "ifRevision": if_revision},
            ),
        )

    def where(self) -> results.Location:
        """Print the file that `save` writes."""
        return cast("results.Location", self._call("where", {}))

    def who(self) -> results.Company:
        """List the clients that have this checkpoint open."""
        return cast("results.Company", self._call("who", {}))
