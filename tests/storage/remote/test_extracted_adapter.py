"""`extract-lora` writes to an object store as a save does."""

import torch

import graftd
from support import adapters
from support.samples import saved


def test_peft_loads_an_adapter_that_was_extracted_to_a_store(store):
    model = torch.nn.ModuleDict({"fc": torch.nn.Linear(4, 6, bias=False)})
    saved(model.state_dict(), "base.pt")
    tuned = {"fc.weight": model.fc.weight.detach() + 1}
    with graftd.open(saved(tuned, "tuned.pt")) as checkpoint:
        checkpoint.extract_lora("base.pt", store.at, rank=1)
    merged = adapters.merged_by_peft(model, str(store.download(store.top, "got")))
    torch.testing.assert_close(merged.state_dict(), tuned)
