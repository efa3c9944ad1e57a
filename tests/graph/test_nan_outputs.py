"""`compare` on a graph whose output has become NaN."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper


@pytest.mark.parametrize("factors", [[np.nan, np.nan], [np.nan, 1]])
def test_nan_comes_before_any_figure(daemon, opened, factors):
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [2]) for name in "xy")
    for file, values in (("good.onnx", [1, 1]), ("bad.onnx", factors)):
        weight = numpy_helper.from_array(np.array(values, np.float32), "w")
        graph = helper.make_graph([helper.make_node("Mul", "xw", "y")], "g", [x], [y], [weight])
        opsets = [helper.make_opsetid("", 17)]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), file)
    opened("bad.onnx")
    done, count = daemon.run("bad.onnx", "compare", "good.onnx"), np.isnan(factors).sum()
    assert f"differs: {count} NaN or Inf differ ({count} NaN in the edited, 0 in" in done.stdout
    assert ("elsewhere max diff 0" in done.stdout) == (count == 1)
    assert "gives NaN in y" in done.stderr
