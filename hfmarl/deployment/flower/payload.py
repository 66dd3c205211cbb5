"""A message's content: one blob in one record."""

from flwr.app import ConfigRecord, Message, RecordDict

from hfmarl.errors import RefusedMessageError

RECORD, FIELD = "hfmarl", "payload"
# Flower's message types.
ORDER, ASK_NAME = "train", "query"


def wrap(payload: bytes) -> RecordDict:
    return RecordDict({RECORD: ConfigRecord({FIELD: payload})})


def unwrap(message: Message) -> bytes:
    record = message.content.get(RECORD) if message.has_content() else None
    payload = record.get(FIELD) if isinstance(record, ConfigRecord) else None
    if not isinstance(payload, bytes):
        raise RefusedMessageError("a message without a payload")
    return payload
