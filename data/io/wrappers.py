"""Where in a JSON file the records are. Each test reads from the start of the file."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from shardtune.data.io.json_values import BadValueError, Scanner

IsRecord = Callable[[Any], bool]

_KEYS_SEEN, _MOST_FIELDS = 20, 4


def holds_record_lists(scanner: Scanner, is_record: IsRecord) -> bool:
    """Whether the file's first array is a record, as a list of messages is, and others follow it."""
    with suppress(BadValueError):
        if not (scanner.take("[") and is_record([scanner.value(advance=False)])):
            return False
        with suppress(BadValueError):  # a broken record
            _skip_members(scanner)
            return bool(scanner.peek())
        return True
    return False


def is_keyed(scanner: Scanner, is_record: IsRecord) -> bool:
    """Whether the file is one object of lists or texts that are records, under keys that are ids and not fields."""
    keys: list[str] = []
    with suppress(BadValueError):
        if not scanner.take("{"):
            return False
        for key in islice(keyed_values(scanner), _KEYS_SEEN):
            if scanner.take("["):  # its first member tells, and it may be a list of all the records
                if not is_record([scanner.value(advance=False)]):
                    return False
                _skip_members(scanner)
            elif scanner.peek() != '"' or not is_record(scanner.value()):
                return False
            keys.append(key)
        are_ids = len(keys) > _MOST_FIELDS or all(any(map(str.isdigit, key)) for key in keys)
        return bool(keys) and are_ids and (len(keys) == _KEYS_SEEN or not scanner.peek())
    return False


def keyed_values(scanner: Scanner) -> Iterator[str]:
    """Stops before each value of the object that has been opened, with its key."""
    for _ in scanner.members("}"):
        key = str(scanner.value())
        scanner.take(":")
        scanner.peek()
        yield key


def _skip_members(scanner: Scanner) -> None:
    for _ in scanner.members("]"):
        scanner.value()


def opens_with_record(scanner: Scanner, is_record: IsRecord) -> bool:
    with suppress(BadValueError):
        return scanner.peek() == "{" and is_record(scanner.value())
    return False


def is_wrapper(scanner: Scanner, is_record: IsRecord) -> bool:
    """Whether the file opens with an object that holds records."""
    with suppress(BadValueError):
        return scanner.take("{") and any(True for _ in inside_wrapper(scanner, is_record, []))
    return False


def inside_wrapper(scanner: Scanner, is_record: IsRecord, lists: list[str], depth: int = 3) -> Iterator[None]:
    """Stops before each record in the object that has been opened: those of its one list of them, or its values."""
    values_are_records = False
    for key in keyed_values(scanner):
        if scanner.take("["):
            first = scanner.value(advance=False) if scanner.peek() in ("{", "[") else None
            if first and (isinstance(first, dict) or isinstance(first[0], dict)) and is_record(first):
                lists.append(key)
                if len(lists) > 1:
                    raise BadValueError(
                        f'there are records under both "{lists[0]}" and "{key}". Give each its own file'
                    )
                yield from scanner.members("]")
            else:
                _skip_members(scanner)
        elif scanner.peek() == "{" and (values_are_records or is_record(scanner.value(advance=False))):
            values_are_records = True
            yield
        elif depth and scanner.take("{"):
            yield from inside_wrapper(scanner, is_record, lists, depth - 1)
        else:
            scanner.value()
