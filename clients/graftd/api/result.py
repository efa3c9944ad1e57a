"""What a command returns to a program."""

import copy
import sys
from collections import OrderedDict
from typing import TYPE_CHECKING, Any

from graftd_protocol.table import Command

if TYPE_CHECKING:
    import pandas


class Result(dict[str, Any]):
    """The protocol's result: a dict, which also draws itself in IPython and Jupyter."""

    __slots__ = ("_command", "_params")

    def __init__(self, *arguments: Any, **fields: Any) -> None:
        super().__init__(*arguments, **fields)
        self._command: Command | None = None
        self._params: dict[str, Any] = {}

    @classmethod
    def of(cls, command: Command, params: dict[str, Any], fields: dict[str, Any]) -> "Result":
        result = cls(fields)
        result._command, result._params = command, params
        if yaml := sys.modules.get("yaml"):  # it takes no subclass for a dict unless told
            for writer in (yaml.SafeDumper, yaml.Dumper):
                writer.add_representer(cls, writer.represent_dict)
        return result

    def to_pandas(self, field: str | None = None) -> "pandas.DataFrame":
        """The result's table as a DataFrame, or the list of records that `field` names."""
        from graftd.notebook.frames import frame

        return frame(self._command.name if self._command else "", self, field)

    def _drawn(self, as_html: bool) -> str | None:
        from graftd.notebook.display import drawn

        return drawn(self._command, self._params, self, as_html) if self._command else None

    def _repr_html_(self) -> str | None:
        return self._drawn(as_html=True)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        if (text := self._drawn(as_html=False)) is None:
            printer.pretty(dict(self))
        else:
            printer.text(text)

    def __copy__(self) -> dict[str, Any]:
        return dict(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        return copy.deepcopy(dict(self), memo)

    def __reduce__(self) -> Any:
        """Pickle as a class that loads without graftd, and that `torch.load` allows."""
        return OrderedDict, (), None, None, iter(self.items())
