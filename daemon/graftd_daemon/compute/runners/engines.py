"""One run of one graph, on its own framework and on the CPU."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graftd_daemon.compute.runners.messages import Side
from graftd_protocol.errors import Error, UsageError

Array = NDArray[Any]
Arrays = dict[str, Array]

# A comparison must not change the user's files.
_WRITES = re.compile(
    r"WriteFile|Save.*|MergeV2Checkpoints|PrintV2|Debug.*|.*PyFunc.*|.*Summary.*Writer"
    r"|DatasetToTFRecord|.*(Cache|Snapshot|Save)Dataset.*|ExperimentalDatasetToTFRecord"
)


def _tensorflow(side: Side, feeds: Arrays, names: list[str]) -> list[Any]:
    import tensorflow as tf

    def port(name: str) -> str:
        return name if ":" in name else f"{name}:0"

    definition = tf.compat.v1.GraphDef()
    with open(side.file, "rb") as file:
        definition.ParseFromString(file.read())
    needed = tf.compat.v1.graph_util.extract_sub_graph(
        definition, [name.partition(":")[0] for name in names]
    )
    inner = [node for function in needed.library.function for node in function.node_def]
    for node in (*needed.node, *inner):
        if _WRITES.fullmatch(node.op):
            raise UsageError(
                f"{side.title} is not run, since {node.name} is a {node.op}, which can write files "
                "or run code; `bypass` it, or choose other outputs with --output"
            )
    for node in definition.node:
        node.device = ""
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(definition, name="")
        return list(session.run(list(map(port, names)), {port(k): v for k, v in feeds.items()}))


def _onnxruntime(side: Side, feeds: Arrays, names: list[str]) -> list[Any]:
    import onnx
    import onnxruntime

    model = onnx.load(side.file, load_external_data=False)
    declared = {output.name for output in model.graph.output}
    if inner := [name for name in names if name not in declared]:
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
        with open(side.file, "wb") as file:  # a temporary copy
            file.write(model.SerializeToString())
    del model
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    # Fusing would round the two graphs differently wherever an edit breaks a pattern.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(side.file, options, ["CPUExecutionProvider"])
    return list(session.run(names, feeds))


def run(side: Side, feeds: Arrays, names: list[str]) -> Arrays:
    names = list(dict.fromkeys(names))
    engine = _onnxruntime if side.format == "onnx" else _tensorflow
    try:
        values = engine(side, feeds, names) if names else []
        return dict(zip(names, map(np.asarray, values), strict=True))
    except Error:
        raise
    except Exception as error:  # each library has its own, with no common base
        lines = str(getattr(error, "message", error)).strip().splitlines() or [repr(error)]
        told = [line.strip() for line in lines if line.strip() and not line.startswith("    ")]
        reason = " ".join(line for line in told if not line.startswith("  File "))
        reason = re.sub(r'File ".*?", line \d+, in \S+ ?', "", reason).replace(side.file, "it")
        raise UsageError(f"{side.title} does not run: {reason[:800]}") from None
