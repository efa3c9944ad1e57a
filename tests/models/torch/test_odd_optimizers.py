"""An optimizer that torch would not have written is left alone, with a warning."""

import pytest

from support.samples import saved, training_state


@pytest.mark.parametrize("place", [0, 3])
def test_params_that_mix_numbers_and_names(opened, place):
    state = training_state()
    params = state["optimizer"]["param_groups"][0]["params"]
    params[place] = "x"
    checkpoint = opened(saved(state, "a.pt"))
    [warning] = checkpoint.rm("model/classifier")["warnings"]
    assert "/optimizer is left as it is" in warning and "mix numbers and names" in warning
    assert checkpoint["optimizer/param_groups/0/params"] == params
