"""Contexts that stay open between calls."""

import os
import weakref
from contextlib import AbstractContextManager, ExitStack


class OpenContext[Value]:
    """Enters a context, and exits it on `close`, on garbage collection or when the interpreter exits."""

    def __init__(self, context: AbstractContextManager[Value]) -> None:
        stack = ExitStack()
        self.value = stack.enter_context(context)
        self.close = weakref.finalize(self, _close_in_owner, stack, os.getpid())


# Releasing one of these would run the `finally` blocks of its generators, and remove the parent's files.
_inherited_stacks: list[ExitStack] = []


def _close_in_owner(stack: ExitStack, owner_pid: int) -> None:
    if os.getpid() == owner_pid:
        stack.close()
    else:
        _inherited_stacks.append(stack)
