"""The settings and resources that one command or library call runs with."""

from dataclasses import dataclass, field

from ooc_boost.data.schema import Schema
from ooc_boost.params import Settings
from ooc_boost.runtime.communicator import Communicator
from ooc_boost.runtime.memory import Budget
from ooc_boost.runtime.progress import Reporter
from ooc_boost.runtime.thread_pool import ThreadPool


@dataclass(frozen=True)
class ExecutionContext:
    settings: Settings
    budget: Budget
    workers: ThreadPool
    reporter: Reporter
    communicator: Communicator = field(default_factory=Communicator)
    base_schema: Schema | None = None  # of the model that training continues
