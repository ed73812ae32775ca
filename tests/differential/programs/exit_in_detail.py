# ranks: 1
import copy
import sys
from unittest import mock

for arguments in ((), (None,), ((1, 2),), ("why",), (SystemExit(3),), (1, 2)):
    try:
        sys.exit(*arguments)
    except (SystemExit, TypeError) as error:
        print(type(error), repr(getattr(copy.copy(error), "code", "")))
with mock.patch("sys.exit", autospec=True) as exit_:
    sys.exit(2)
print(exit_.call_args)
