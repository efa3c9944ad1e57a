"""How these formats are recognised. Every open imports this, so it must stay light."""

from graftd_daemon.formats.format import Format
from graftd_daemon.formats.graphs import recognising

ROWS = [
    Format("graphdef", "a GraphDef", "graphs.graphdef", recognising.graphdef, (".pb",)),
    Format("graphdef-text", "a text GraphDef", "graphs.text", recognising.text, (".pbtxt",)),
    Format("onnx", "an ONNX model", "graphs.onnx", recognising.onnx, (".onnx",)),
]
