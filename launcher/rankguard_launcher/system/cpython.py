"""The stacks of another CPython process, read from its memory. It is neither stopped nor told.

It runs on while we read, so any pointer may be stale. Every walk and every size has a limit, and
what makes no sense is read again. The stack of a busy thread may still mix two moments.

faulthandler would need a signal and a descriptor, and it walks other threads' frames with no lock.
"""

import contextlib
import os
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

from rankguard_launcher.system import elf, layouts, linetable, procfs

_TRIES, _MOST_FRAMES, _MOST_THREADS, _LONGEST_NAME, _LONGEST_TABLE = 10, 100, 1 << 14, 500, 1 << 20
_LONGEST_WALK = 3 * _MOST_FRAMES  # not every frame is shown
_NEW_IN = {"Py_NewRef": 10, "PyFrame_GetBack": 9, "Py_RunMain": 8}  # Py_Version came with 3.11
_SHIMS = (3, 4)  # from 3.12 on, the status of a frame that stands for C code, as the outermost does
_ROOTS = {8: (1,), 9: (1,), 10: (0,), 11: (0,)}  # before that: executing, or owned by the thread
_TYPE_FLAGS, _IS_TEXT, _IS_EXCEPTION = 152, 1 << 28, 1 << 30  # from the end of a type's head
_ENCODINGS = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}


class Frame(NamedTuple):
    file: str
    line: int
    function: str


class Raised(NamedTuple):
    words: str  # its type, and those of its arguments that are text
    frames: list[Frame]  # from where it was caught to where it was raised


class Stack(NamedTuple):
    frames: list[Frame]  # the most recent call last
    is_whole: bool  # or its outer end is missing
    handling: Raised | None = None


class Unreadable(Exception):
    """The message says why."""


class _Torn(Exception):
    """What we read has changed under us."""


def is_cpython(pid: int) -> bool:
    """Going by its symbols, whatever its name. It may block."""
    with contextlib.suppress(OSError):
        return bool(_symbols(pid)("_PyRuntime"))
    return False


def stacks(pid: int) -> Iterator[Stack]:
    """Each thread's, the main thread first. It may block."""
    try:
        with procfs.memory(pid) as memory:
            reader = _Reader(memory.fileno(), _symbols(pid))
            yield from map(reader.stack, reader.threads())
    except PermissionError:
        raise Unreadable("rankguard is not allowed to read its memory") from None
    except (OSError, _Torn):
        raise Unreadable("it changed while it was being read") from None


def _symbols(pid: int) -> Callable[[str], int]:
    """Look symbols up in the program and then in libpython, as the linker does. 0 is for none."""
    program, files = os.readlink(f"/proc/{pid}/exe"), {}
    for line in procfs.read(pid, "maps").splitlines():
        if "python" in line or line.endswith(program):
            span, _, offset, *_, path = line.split(None, 5)
            wanted = path == program or os.path.basename(path).startswith(("libpython", "python"))
            if wanted and not int(offset, 16) and path not in files:
                # By these names, it may be in a container, or the program may have been replaced.
                name = f"/proc/{pid}/exe" if path == program else f"/proc/{pid}/root{path}"
                files[path] = elf.read(name), int(span.partition("-")[0], 16)
    order = [files[path] for path in sorted(files, key=program.__ne__)]
    return lambda name: next(filter(None, (file.address(name, at) for file, at in order)), 0)


class _Reader:
    def __init__(self, memory: int, symbol: Callable[[str], int]) -> None:
        self._memory = memory
        self._runtime, self._code_type = symbol("_PyRuntime"), symbol("PyCode_Type")
        if not self._runtime:
            raise Unreadable("it is not CPython, or its library has been replaced")
        if version := symbol("Py_Version"):
            self._minor = self._word(version) >> 16 & 0xFF
        else:
            self._minor = next((minor for name, minor in _NEW_IN.items() if symbol(name)), 7)
        words = memoryview(self._read(self._runtime, 8 * layouts.WORDS)).cast("Q")
        if not (layout := layouts.of(self._minor, words)):
            raise Unreadable(f"we cannot read Python 3.{self._minor}")
        self._at = layout
        self._frames: dict[tuple[int, int], Frame] = {}

    def threads(self) -> list[int]:
        """The oldest first. A thread that ends can cut the list short, so two walks must agree."""
        at, before = self._at, None
        for _ in range(_TRIES):
            with contextlib.suppress(_Torn):
                threads = [
                    thread
                    for each in self._list(self._runtime + at.interpreters, at.next_interpreter)
                    for thread in self._list(each + at.threads, at.next_thread)
                ]
                if threads[:1] == before:
                    return threads
                before = threads[:1]
        raise _Torn

    def stack(self, thread: int) -> Stack:
        stack = Stack([], False)
        for _ in range(_TRIES):
            with contextlib.suppress(_Torn, struct.error):
                raw = self._walk(thread)
                frames = [frame for frame in map(self._decode, reversed(raw.values())) if frame]
                is_deep = len(frames) > _MOST_FRAMES
                is_whole = not is_deep and (not raw or self._is_outermost([*raw][-1]))
                stack = Stack(frames[-_MOST_FRAMES:], is_whole)
                if is_whole or is_deep:
                    break
        with contextlib.suppress(_Torn, struct.error):
            stack = stack._replace(handling=self._handled(thread))
        return stack

    def _handled(self, thread: int) -> Raised | None:
        """Each generator that runs has its own item, which leads to its caller's."""
        at = self._at
        for item in reversed(self._list(thread + at.frame + at.handled, at.previous)):
            error = self._word(item + at.exception)
            if error and self._is_kind(error, _IS_EXCEPTION):
                return Raised(self._words_of(error), self._traceback(error))
        return None

    @property
    def _head(self) -> int:
        """The size of what every object begins with."""
        return int(self._at.object_type) + 8

    def _is_kind(self, address: int, flag: int) -> bool:
        kind = self._word(address + self._at.object_type)
        return bool(self._word(kind + self._head + _TYPE_FLAGS) & flag)

    def _words_of(self, error: int) -> str:
        at, head = self._at, self._head
        name = self._read(self._word(self._word(error + at.object_type) + head + 8), 100)
        arguments = self._word(error + head + 8)
        places = [arguments + head + at.items + 8 * n for n in range(3)]
        del places[self._word(arguments + head) :]
        texts = [
            self._text(place) for place in places if self._is_kind(self._word(place), _IS_TEXT)
        ]
        kind = name.partition(b"\0")[0].decode(errors="replace")
        return f"{kind}: {', '.join(texts)}" if texts else kind

    def _traceback(self, error: int) -> list[Frame]:
        at, head, frames = self._at, self._head, []
        for entry in self._list(error + head + at.traceback, head)[:_MOST_FRAMES]:
            frame = self._word(entry + head + 8)
            frame = self._word(frame + head + 8) if self._minor >= 11 else frame
            offset = _number("i", self._read(entry + head + 16, 4), 0)
            frames.append(self._locate(self._word(frame + at.code) & ~3, offset))
        return frames[::-1]

    def _list(self, head: int, link: int) -> list[int]:
        """A linked list, from its tail."""
        nodes: dict[int, None] = {}
        node = self._word(head)
        while node:
            if node in nodes or len(nodes) == _MOST_THREADS:
                raise _Torn
            nodes[node] = None
            node = self._word(node + link)
        return list(reversed(nodes))

    def _walk(self, thread: int) -> dict[int, bytes]:
        """The frames by address, the innermost first. Decoding can wait: code lasts longer."""
        at = self._at
        size = max(at.caller, at.code, at.position, at.status, at.copy or 0) + 8
        address = self._word(thread + at.frame)
        if at.c_frame is not None:
            address = self._word(address + at.c_frame)
        frames: dict[int, bytes] = {}
        while address and len(frames) < _LONGEST_WALK:
            if address in frames:
                raise _Torn
            frames[address] = frame = self._read(address, size)
            address = _number("Q", frame, at.caller)
        return frames

    def _is_outermost(self, address: int) -> bool:
        """A frame that has just returned or yielded has no caller either, but its status differs.

        One look can fall between the changes of the two.
        """
        at, roots = self._at, _ROOTS.get(self._minor, _SHIMS)
        return all(
            not self._word(address + at.caller) and self._read(address + at.status, 1)[0] in roots
            for _ in range(_TRIES)
        )

    def _decode(self, frame: bytes) -> Frame | None:
        at = self._at
        if self._minor >= 12 and frame[at.status] in _SHIMS:
            return None
        code = _number("Q", frame, at.code) & ~3  # the low bits are a tag
        if self._minor < 11:
            offset = _number("i", frame, at.position) * (2 if self._minor == 10 else 1)
        elif at.copies:  # with no GIL, each thread runs its own copy of the bytecode
            copy = self._word(code + at.copies) + 8 + 8 * _number("i", frame, at.copy)
            offset = _number("Q", frame, at.position) - self._word(copy)
        else:
            offset = _number("Q", frame, at.position) - code - at.bytecode
        if (code, offset) not in self._frames:
            self._frames[code, offset] = self._locate(code, offset)
        found = self._frames[code, offset]
        return None if found.file == "__init__" else found  # 3.13 puts one under a constructor

    def _locate(self, code: int, offset: int) -> Frame:
        at = self._at
        if self._word(code + at.object_type) != self._code_type or not -2 <= offset < 1 << 28:
            raise _Torn
        address = self._word(code + at.line_table)
        size = min(self._word(address + at.length), _LONGEST_TABLE)
        down = linetable.lines_down(self._minor, self._read(address + at.content, size), offset)
        line = _number("i", self._read(code + at.first_line, 4), 0) + down
        return Frame(self._text(code + at.file), line, self._text(code + at.name))

    def _text(self, pointer: int) -> str:
        at, address = self._at, self._word(pointer)
        head = self._read(address, at.ascii_content)
        interned_bits = 8 if at.copies else 2  # a whole byte where there is no GIL
        flags = _number("I", head, at.kind) >> interned_bits
        width, is_compact, is_ascii = flags & 7, flags & 8, flags & 16
        if width not in _ENCODINGS:
            raise _Torn
        longer_head = address + at.ascii_content + (16 if self._minor >= 12 else 24)
        if is_compact:
            start = address + at.ascii_content if is_ascii else longer_head
        else:  # a subclass of str
            start = self._word(longer_head)
        length = min(_number("Q", head, at.length), _LONGEST_NAME)
        return self._read(start, length * width).decode(_ENCODINGS[width], "replace")

    def _word(self, address: int) -> int:
        return _number("Q", self._read(address, 8), 0)

    def _read(self, address: int, size: int) -> bytes:
        try:
            data = os.pread(self._memory, size, address)
        except (OSError, OverflowError):
            raise _Torn from None
        if len(data) < size:
            raise _Torn
        return data


def _number(form: str, data: bytes, offset: int) -> int:
    return int(struct.unpack_from(form, data, offset)[0])
