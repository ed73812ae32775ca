"""What the fields of a record must look like. It is checked once, so that no reader need."""

from collections.abc import Callable
from typing import Any

from rankguard_launcher.sinks.timeline import epoch_of

Check = Callable[[Any], bool]
_LARGEST = 10**12


def _text(value: Any) -> bool:
    return isinstance(value, str)


def _number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < _LARGEST


def _whole(value: Any) -> bool:
    return type(value) is int and _number(value)


def _time(value: Any) -> bool:
    try:
        return _text(value) and _number(epoch_of(value))
    except (ValueError, OverflowError, OSError):
        return False


def _seconds(value: Any) -> bool:
    return isinstance(value, dict) and all(map(_number, value.values()))


def _texts_by_name(value: Any) -> bool:
    return isinstance(value, dict) and all(map(_text, value.values()))


def _or_null(check: Check) -> Check:
    return lambda value: value is None or check(value)


def _list_of(check: Check) -> Check:
    return lambda value: isinstance(value, list) and all(map(check, value))


def _fields(needed: dict[str, Check], **optional: Check) -> Check:
    return lambda value: isinstance(value, dict) and not _bad_field(value, needed, optional)


def _bad_field(value: dict[str, Any], needed: dict[str, Check], optional: dict[str, Check]) -> str:
    for name, check in (needed | optional).items():
        if not (check(value[name]) if name in value else name in optional):
            return name
    return ""


_CAUSE = _fields(
    {"kind": _text, "message": _text, "rank": _or_null(_whole), "host": _or_null(_text)},
    detail=_text,
    hint=_text,
)
_ATTEMPT = _fields(
    {"finished_at": _time, "exit_code": _whole, "cause": _or_null(_CAUSE)},
    started_at=_time,
    **dict.fromkeys(("hosts", "excluded", "moved_aside"), _list_of(_text)),
    **dict.fromkeys(("first_progress_at", "last_progress_at", "saved_at"), _or_null(_time)),
    cold_because=_or_null(_text),
)
_HARDWARE = _fields(
    {**dict.fromkeys(("host", "device", "what", "kind"), _text), "attempt": _whole, "at": _time},
    xid=_or_null(_whole),
)
_PHASE = _fields({"name": _text, "started_at": _time, "finished_at": _or_null(_time)})
_NEEDED = {"status": _text, "started_at": _time, "phases": _list_of(_PHASE), "seconds": _seconds}
# An heir that cannot read the hub's record writes one without most of these.
_OPTIONAL = {
    **dict.fromkeys(("id", "host"), _text),
    **dict.fromkeys(("slurm_job", "slurm_array_task", "mlflow_run", "stacks"), _or_null(_text)),
    **dict.fromkeys(("scheduler", "scheduler_job"), _or_null(_text)),
    **dict.fromkeys(("exit_code", "ranks"), _or_null(_whole)),
    **dict.fromkeys(("later_causes_omitted", "phases_omitted", "attempt"), _whole),
    **dict.fromkeys(("command", "left_running", "excluded"), _list_of(_text)),
    **dict.fromkeys(("log_dir", "flight_recorder", "no_restart"), _or_null(_text)),
    "slow_ranks": _list_of(
        _fields({"rank": _whole, "host": _text, "ratio": _number}, reason=_text)
    ),
    "hardware": _list_of(_HARDWARE),
    "time_in_mpi": _list_of(_or_null(_number)),
    **dict.fromkeys(("adapter_problems", "placement", "left_out"), _texts_by_name),
    "waits": _list_of(_fields({"ranks": _text, "in": _text, "for": _or_null(_text)})),
    "deadlock": _list_of(_whole),
    "waits_in_attempt": _whole,
    "finished_at": _or_null(_time),
    "cause": _or_null(_CAUSE),
    "later_causes": _list_of(_CAUSE),
    "attempts": _list_of(_ATTEMPT),
}


def bad_field(record: dict[str, Any]) -> str:
    """The name of one that is missing or malformed, if any. Unknown fields may hold anything."""
    return _bad_field(record, _NEEDED, _OPTIONAL)
