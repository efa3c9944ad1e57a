"""Methods that hand values and tensors to a program."""

from typing import Annotated, Any

from msgspec import Meta

from graftd_daemon.commands.framework.call import Call
from graftd_daemon.commands.framework.declare import Param, Record, Result, query, service
from graftd_daemon.compute.memory.blocks import (
    Block,
    HostBlock,
    Loan,
    Resident,
    WorkerBlock,
    lay_out,
    populate,
)
from graftd_daemon.compute.memory.feed import Feed
from graftd_daemon.core import allowance, progress, tree
from graftd_daemon.core.limits import MAX_LITERAL_DEPTH
from graftd_daemon.core.stored import fresh
from graftd_daemon.core.tensor.compaction import by_storage, compact
from graftd_daemon.core.tensor.data import Data, verify
from graftd_daemon.core.tensor.elements import readable
from graftd_daemon.core.tensor.encoding import decoded
from graftd_daemon.core.tensor.tensor import AnyTensor, Encoded, Tensor
from graftd_daemon.core.tree import keys, select
from graftd_daemon.core.tree.display import brief
from graftd_daemon.core.tree.node import Node
from graftd_daemon.core.values import Blob, Container, Symbol
from graftd_daemon.models.torch import module_metadata
from graftd_daemon.sessions.client import Client, Read
from graftd_daemon.sessions.transfers import Download
from graftd_daemon.storage.descriptors import Pin
from graftd_daemon.storage.sources import refs_of
from graftd_protocol import paths, wire
from graftd_protocol.errors import DeviceError, UsageError
from graftd_protocol.paths import Path
from graftd_protocol.units import format_size

Binary = bytes  # a field called `bytes` hides the type within its class

_USUAL_READ = 32 << 20
_MOST_READ = 1 << 30  # the reply is encoded in one go, while other clients wait
_MOST_DOWNLOADS = 16  # for each client, whose threads may share it
_MOST_DESCRIPTORS = 200  # one message can pass 253


class Region(Record, kw_only=True, array_like=True):
    """One storage, as a range of one of `blocks`."""

    block: int
    start: int
    bytes: int


class View(Record, kw_only=True, array_like=True):
    """`flags` holds n for a NumPy array, c for conjugate and - for negative."""

    region: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    flags: str


class Memory(Record, kw_only=True):
    """A block. The ticket collects a descriptor for each, which as a rule maps it.

    With `cuda`, a device's handle, the memory stays for as long as the descriptor is open. With
    `download`, the descriptor maps a window, through which that method passes the block.
    """

    bytes: int
    cuda: dict[str, Any] | None = None
    download: int | None = None


class Fetched(Result, kw_only=True):
    """`value` is a wire value with three more tags.

    `tensor` gives an index into `views`, `encoded` a sparse or quantized tensor as
    [encoding, dtype, shape, settings, parts], and `opaque` an object's description, beside a
    `handle` by which `put` takes the object back.
    """

    path: str
    revision: int
    value: Any
    metadata: Any
    views: list[View]
    regions: list[Region]
    blocks: list[Memory]
    ticket: str | None


class _Encoder:
    def __init__(self, top: Path, client: Client) -> None:
        self.client = client
        self.top = len(top)
        self.tensors: list[Tensor] = []
        self.labels: dict[int, str] = {}

    def tensor(self, tensor: AnyTensor, path: Path) -> object:
        if isinstance(tensor, Encoded) and not tensor.encoding.startswith(
            ("sparse", "quant", "meta")
        ):
            tensor = decoded(tensor) or tensor
        if isinstance(tensor, Encoded):
            parts = [self.tensor(part, path) for part in tensor.parts]
            fields = (
                tensor.encoding,
                tensor.dtype,
                tensor.shape,
                wire.encode(tensor.settings),
                parts,
            )
            return {"$type": "encoded", "value": fields}
        self.tensors.append(tensor)
        self.labels[tensor.storage.identity] = ".".join(path)
        return {"$type": "tensor", "value": len(self.tensors) - 1}

    def node(self, node: Node, path: Path, flat: bool = False) -> object:
        value = node.value
        if isinstance(value, Tensor | Encoded):
            return self.tensor(value, path)
        if value is None or (isinstance(value, Container) and value.is_directory):
            if len(path) - self.top > MAX_LITERAL_DEPTH:
                raise UsageError("the value is nested too deeply to hand over; fetch a part of it")
            if flat or not (value and value.is_sequence):
                return {"$type": "dict", "value": self._items(node, path, "" if flat else None)}
            items = [self.node(c, path + at) for at, c in tree.entries(node) if not c.slot.hidden]
            return items if value.kind == "list" else {"$type": "tuple", "value": items}
        if isinstance(value, Blob):
            content = value.data.read()
            return wire.encode(
                content.decode("utf-8", "surrogatepass") if value.kind == "str" else content
            )
        try:
            return wire.encode(keys.to_python(node))
        except keys.NotLiteralError:
            text = value.describe() if isinstance(value, Symbol) else brief(node, 2000)
            handle = self.client.handle_for(path, node)
            return {"$type": "opaque", "value": paths.printable(text), "handle": handle}

    def _items(self, node: Node, path: Path, prefix: str | None) -> list[list[object]]:
        """Encode a node's entries. With a prefix, nested dicts and modules are flattened."""
        items: list[list[object]] = []
        skipped = keys.transient_buffers(node) if prefix is not None else ()
        for at, child in tree.entries(node):
            if child.slot.hidden or at[0] in skipped:
                continue
            key, inner = keys.key_of(at, child, node), child.value
            is_mapping = isinstance(inner, Container) and inner.kind in ("dict", "module", "object")
            if prefix is not None and is_mapping and at[-1] != "_extra_state":
                items += self._items(child, path + at, f"{prefix}{key}.")
            else:
                name = key if prefix is None else f"{prefix}{key}"
                items.append([wire.encode(name), self.node(child, path + at)])
        return items


def _flags(tensor: Tensor) -> str:
    traits = tensor.traits
    flags = {"n": traits.family == "numpy", "c": traits.conjugate, "-": traits.negative}
    return "".join(letter for letter, is_set in flags.items() if is_set)


class _Outlet:
    """The blocks of one `fetch`, each with its description and the holder of its descriptor."""

    def __init__(self, call: Call, cuda: bool, windowed: bool) -> None:
        self._call, self._cuda, self._windowed = call, cuda, windowed
        self.blocks: dict[Block, tuple[Memory, HostBlock | Loan]] = {}
        self._refused: set[Block] = set()

    def shares(self, block: Block) -> bool:
        """Hand over a resident block as it is, if the client can use it so."""
        if block in self.blocks or block in self._refused or len(self.blocks) >= _MOST_DESCRIPTORS:
            return block in self.blocks
        if isinstance(block, HostBlock) and not self._windowed:
            self.blocks[block] = Memory(bytes=block.nbytes), block
        elif isinstance(block, WorkerBlock) and self._cuda:
            try:
                if not self._windowed:  # a client that knows no loans
                    raise DeviceError("this client is older than the daemon")
                loan = block.lend()
                self.blocks[block] = Memory(bytes=block.nbytes, cuda=loan.handle), loan
            except DeviceError as error:
                self._refused.add(block)
                progress.warn(f"tensors on {block.device} were copied through the host: {error}")
        return block in self.blocks

    def copies(self, wanted: dict[Data, str]) -> dict[Data, Resident]:
        """Put storages in one more block, which the daemon lets go once the client has it."""
        call, (placed, size) = self._call, lay_out(wanted)
        if self._windowed:
            sources = Pin(refs_of(call.session.checkpoint.sources), "command")
            download, number = Download(Feed(placed, size, call.context), sources), fresh() % 2**48
            for abandoned in list(call.client.downloads)[:-_MOST_DOWNLOADS]:
                call.client.downloads.pop(abandoned, None)
            call.client.downloads[number] = download
            outline = Block("the client", size)
            self.blocks[outline] = Memory(bytes=size, download=number), download.block
            return {data: Resident(data.nbytes, outline, start) for start, data, _ in placed}
        if size > allowance.memory_bytes():
            raise DeviceError(f"out of memory: {format_size(size)} is more than this machine has")
        block = HostBlock(size)
        self.blocks[block] = Memory(bytes=size), block
        return populate(block, placed, call.context)


def _deliver(call: Call, encoder: _Encoder, outlet: _Outlet, result: Fetched) -> None:
    """Hand storages to the client: resident ones as they are, and the rest as copies."""
    groups = by_storage(encoder.tensors)
    copies: dict[int, Resident] = {}
    compacted, wanted = {}, {}
    for identity, views in groups.items():
        copy = call.session.residency.copy_of(views[0].storage.data)
        if copy and outlet.shares(copy.block):
            copies[identity] = copy
        else:
            compacted[identity] = plan = compact(views)
            wanted[plan.data] = encoder.labels[identity]
            if (
                plan.data is not views[0].storage.data
                and 2 * plan.reachable > views[0].storage.data.nbytes
            ):
                verify(views[0].storage.data, encoder.labels[identity], call.context)
    made = outlet.copies(wanted) if wanted else {}
    copies |= {identity: made[plan.data] for identity, plan in compacted.items()}
    numbers = {block: n for n, block in enumerate(outlet.blocks)}
    regions = {identity: number for number, identity in enumerate(copies)}
    result.blocks = [memory for memory, _ in outlet.blocks.values()]
    result.regions = [
        Region(block=numbers[c.block], start=c.start, bytes=c.nbytes) for c in copies.values()
    ]
    for tensor in encoder.tensors:
        identity = tensor.storage.identity
        moved = compacted.get(identity)
        offset, strides = moved.layout(tensor) if moved else (tensor.offset, tensor.strides)
        result.views.append(
            View(
                region=regions[identity],
                dtype=tensor.dtype,
                shape=tensor.shape,
                strides=strides,
                offset=offset,
                flags=_flags(tensor),
            )
        )
    if shared := [holder for _, holder in outlet.blocks.values()]:
        result.ticket = call.registry.offers.make(call.client, shared)


@query("fetch", None)
def fetch(
    call: Call,
    path: Annotated[str, Param("a node, or part of a tensor")] = "/",
    state_dict: Annotated[bool, Param("flatten a directory to dotted keys")] = False,
    cuda: Annotated[bool, Param("hand over tensors that are on a GPU by CUDA IPC")] = False,
    windowed: Annotated[bool, Param("leave the rest to `download`; `cuda` needs this")] = False,
) -> Fetched:
    """Give a node's value to a program on this machine, with its tensors in shared memory."""
    at, node = select.only(select.select_parts(call.root, path), path)
    if state_dict and not node.is_directory:
        raise UsageError(f"{paths.spell(at)} is not a directory, so it has no state dict")
    home, holder = tree.owner(call.root, (*at, ""))
    table = module_metadata.rebased(holder, at[len(home) :]) if state_dict else None
    encoder = _Encoder(at, call.client)
    shown = Node(None, node.children) if state_dict and node.is_leaf else node
    result = Fetched(
        path=paths.spell(at),
        revision=call.history.revision,
        value=encoder.node(shown, at, state_dict),
        metadata=table and encoder.node(table, at),
        views=[],
        regions=[],
        blocks=[],
        ticket=None,
    )
    _deliver(call, encoder, _Outlet(call, cuda, windowed), result)
    reads = call.client.reads.setdefault(call.session, {})
    reads.pop(at, None)
    reads[at] = Read(tree.get(call.root, at), call.session.reloads)
    return result


class Downloaded(Result, kw_only=True):
    """Each copy is an offset in the window, an offset in the block, and a count of bytes."""

    copies: list[tuple[int, int, int]]
    done: bool


@service("download", None, since="0.2.0")
def download(
    call: Call,
    download: Annotated[int, Param("the number that `fetch` gave a block")],
    stop: Annotated[bool, Param("give it up")] = False,
) -> Downloaded:
    """Put the next bytes of a fetched block in its window, where they stay for one more call."""
    found = call.client.downloads.pop(download, None)  # one that fails is gone
    if stop:
        return Downloaded(copies=[], done=True)
    if found is None:
        raise UsageError(f"there is no download {download} on this connection")
    copies = found.feed.fill(found.window)
    if not found.feed.is_done:
        call.client.downloads[download] = found
    return Downloaded(copies=list(copies), done=found.feed.is_done)


class Chunk(Result, kw_only=True):
    """`data` is base64 in JSON. `bytes` is the size of the whole tensor."""

    dtype: str
    shape: list[int]
    bytes: int
    data: Binary
    revision: int


@query("read", None)
def read(
    call: Call,
    path: Annotated[str, Param("a tensor, or part of one")],
    offset: Annotated[Annotated[int, Meta(ge=0)], Param("bytes to skip")] = 0,
    length: Annotated[Annotated[int, Meta(ge=0)], Param("the most bytes to return")] = _USUAL_READ,
) -> Chunk:
    """Read a tensor's elements over the connection: row-major and little-endian."""
    at, node = select.only(select.select_parts(call.root, path), path)
    tensor = decoded(node.value) if isinstance(node.value, Tensor | Encoded) else None
    if tensor is None:
        raise UsageError(f"{paths.spell(at)} is not a tensor with values")
    if min(length, tensor.nbytes - offset) > _MOST_READ:
        raise UsageError(f"a read returns at most {_MOST_READ:,} bytes; use `offset` for the rest")
    if offset == 0 and 2 * tensor.nbytes > tensor.storage.data.nbytes <= 2 * length:
        verify(tensor.storage.data, keys.label(call.root, at), call.context)
    progress.current().advance()
    return Chunk(
        dtype=tensor.dtype,
        shape=list(tensor.shape),
        bytes=tensor.nbytes,
        data=readable(tensor, call.context).read(offset, length, call.context),
        revision=call.history.revision,
    )
