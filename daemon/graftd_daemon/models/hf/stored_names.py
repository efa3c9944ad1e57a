"""The keys that transformers stores under other names than its loaded model has."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache

from graftd_daemon.models.hf import architecture
from graftd_daemon.models.hf.helper.process import Request


class ListStoredNames(Request[dict[str, str]], frozen=True):
    config: str

    def answer(self, descriptors: Sequence[int]) -> dict[str, str]:
        from graftd_daemon.models.hf.helper import description, meta_model

        return description.stored_names(meta_model.build(self.config))


def stored_names(config: Mapping[str, object]) -> dict[str, str]:
    """Map loaded keys to stored ones where they differ, or raise `UnknownArchitectureError`."""
    return _ask(json.dumps(config))


@lru_cache(maxsize=4)
def _ask(config: str) -> dict[str, str]:
    return architecture.ask(ListStoredNames(config))
