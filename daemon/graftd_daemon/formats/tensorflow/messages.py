"""The messages that TensorBoard's copy of TensorFlow's protocol lacks, in a pool of their own."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from graftd_protocol.errors import FormatError

# Each field is its number, its name and its type. A star marks a repeated one.
_MESSAGES = {
    "Dimension": "1 size int64",
    "Shape": "2 dim *Dimension",
    "Extent": "1 start int64, 2 length int64",
    "Slice": "1 extent *Extent",
    "Version": "1 producer int32, 2 min_consumer int32",
    "Header": "1 num_shards int32, 2 endianness int32, 3 version Version",
    "Entry": "1 dtype int32, 2 shape Shape, 3 shard_id int32, 4 offset int64, 5 size int64, "
    "6 crc32c fixed32, 7 slices *Slice",
    "SavedTensor": "1 name bytes, 2 shape Shape, 3 type int32, 4 slice *Slice",
    "SavedTensors": "1 tensor *SavedTensor",
    "SavedSlices": "1 meta SavedTensors",
}


def _declare() -> dict[str, Any]:
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="checkpoint.proto", syntax="proto2")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, label, kind in map(str.split, fields.split(",")):
            field = message.field.add(name=label, number=int(number))
            field.label = kinds.LABEL_REPEATED if kind[0] == "*" else kinds.LABEL_OPTIONAL
            if (kind := kind.lstrip("*")) in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = kinds.Type.Value(f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return {n: message_factory.GetMessageClass(pool.FindMessageTypeByName(n)) for n in _MESSAGES}


_CLASSES = _declare()
Header, Entry, SavedSlices = (_CLASSES[name] for name in ("Header", "Entry", "SavedSlices"))


def parse(kind: Any, raw: bytes, subject: str) -> Any:
    try:
        return kind.FromString(raw)
    except (DecodeError, UnicodeError):
        raise FormatError(f"{subject} is damaged") from None
