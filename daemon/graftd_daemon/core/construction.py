"""The recipe of a Python object: the call that makes it, and how its state is put back."""

from graftd_daemon.core.stored import Stored
from graftd_daemon.core.values import Symbol


class Construction(Stored, frozen=True, tag="Construction"):
    """The rest of an object is in its node's children, told apart by their roles:

    (none)      its items, its elements, or for a record such as a named tuple its arguments
    attribute   an entry of its state; `slot` if it comes from `__slots__`
    state, args, kwargs, function, elements    that part, whole
    _parameters, _buffers, _modules            an entry of that dict of a torch module
    """

    opcode: str
    function: Symbol | None
    has_state: bool = False
    has_slots: bool = False
    items_are_argument: bool = False  # as in Counter({...})
    items_are_state: bool = False  # as in EasyDict, whose attributes repeat its items
