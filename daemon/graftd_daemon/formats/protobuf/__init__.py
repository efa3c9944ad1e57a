"""Protocol buffers of graphs: what GraphDef and ONNX share."""
