"""Every setting, declared once. Flags, TOML keys, Python arguments, checks and help come from here."""

from ooc_boost.params.groups import InputOptions, Resources, SelectionOptions, StoreOptions, TrainParams
from ooc_boost.params.settings import Settings

__all__ = ["InputOptions", "Resources", "SelectionOptions", "Settings", "StoreOptions", "TrainParams"]
