"""The whole shapes of a model whose `config.json` lies beside its ranks' files."""

from typing import Any

from graftd_daemon.core import progress
from graftd_daemon.formats.api import Candidate
from graftd_daemon.formats.hf.reader import CONFIG_FILE, read_json
from graftd_daemon.formats.torch.ranks import names
from graftd_daemon.models.hf import architecture
from graftd_protocol.errors import FormatError
from graftd_protocol.units import counted


def settings(folder: Candidate, name: str) -> dict[str, Any]:
    """A JSON object beside the weights, or an empty one."""
    candidate = names.child(folder, name)
    try:
        found = read_json(candidate.file) if candidate.is_optional_file else {}
    except FormatError as error:
        progress.notice(str(error))
        return {}
    return found if isinstance(found, dict) else {}


def of(folder: Candidate) -> architecture.Shapes:
    config = settings(folder, CONFIG_FILE)
    if "model_type" not in config:
        return {}
    try:
        model = architecture.describe(config)
    except architecture.UnknownArchitectureError as error:
        progress.notice(f"{CONFIG_FILE} was not used, since {error}")
        return {}
    tied = {key: model.shapes[other] for key, other in model.tied.items() if other in model.shapes}
    return model.shapes | tied


def uncounted(ranks: int) -> str:
    """The note for files that cannot show that their last ranks are missing."""
    return (
        f"joined {counted(ranks, 'rank')}; nothing here says how many there were, so if there "
        "were more, the tensors are cut short"
    )
