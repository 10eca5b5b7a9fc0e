"""The sequence encoders, by the name that `model.sequence_encoder` takes."""

from prectr.modules.sequence_encoder import SequenceEncoder
from prectr.modules.sequence_encoders import attention, bst, din, events, hstu, mean

SEQUENCE_ENCODERS: dict[str, type[SequenceEncoder]] = {
    "attention": attention.TargetAttention,
    "events": events.EventAttention,
    "mean": mean.Mean,
    "din": din.DIN,
    "bst": bst.BST,
    "hstu": hstu.HSTU,
}
