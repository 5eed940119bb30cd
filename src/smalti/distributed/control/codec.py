"""Messages as JSON, checked against their type annotations on the way in. A dataclass is the list of its fields."""

import base64
import json
import math
from collections.abc import Callable
from functools import cache
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from smalti.distributed.control.messages import KINDS, Message
from smalti.distributed.errors import DistributedError

T = TypeVar("T")
_KIND_BY_NAME = {kind.__name__: kind for kind in KINDS}


class ProtocolError(DistributedError):
    """The other end of a link sent what no rank of this job would."""


def _flatten(value: Any) -> Any:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return [getattr(value, name) for name in value.__dataclass_fields__]


_ENCODER = json.JSONEncoder(default=_flatten, separators=(",", ":"), check_circular=False)


def dump(value: object) -> bytes:
    return _ENCODER.encode(value).encode()


def encode(message: Message) -> bytes:
    return dump([type(message).__name__, message])


def load(kind: type[T], data: bytes) -> T:
    value: T = _parse(data, _reader(kind))  # type: ignore[arg-type]
    return value


def decode(data: bytes) -> Message:
    return _parse(data, _read_message)


def _parse(data: bytes, read: Callable[[Any], T]) -> T:
    try:
        return read(json.loads(data))
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise ProtocolError(f"malformed message: {error!r:.200}") from None


def _read_message(value: Any) -> Message:
    name, fields = _expect(list, value)
    message: Message = _reader(_KIND_BY_NAME[name])(fields)  # type: ignore[arg-type]
    return message


def _expect(kind: Any, value: Any) -> Any:
    if type(value) is not kind or (kind is float and not math.isfinite(value)):
        raise TypeError(f"expected {kind.__name__}")
    return value


@cache
def _reader(kind: Any) -> Callable[[Any], Any]:
    if isinstance(kind, UnionType):
        present = _reader(get_args(kind)[0])
        return lambda value: None if value is None else present(value)
    if get_origin(kind) is tuple:
        element = _reader(get_args(kind)[0])
        return lambda value: tuple(map(element, _expect(list, value)))
    if get_origin(kind) is dict:
        entry = _reader(get_args(kind)[1])
        return lambda value: {key: entry(item) for key, item in _expect(dict, value).items()}
    if kind is bytes:
        return lambda value: base64.b64decode(_expect(str, value), validate=True)
    if kind in (int, float, str, bool):
        return lambda value: _expect(kind, value)
    fields = [_reader(annotation) for annotation in get_type_hints(kind).values()]
    return lambda value: kind(*[read(item) for read, item in zip(fields, _expect(list, value), strict=True)])
