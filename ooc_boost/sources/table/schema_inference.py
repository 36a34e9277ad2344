"""The schema of a table: inferred from its flat columns, or checked against them."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from ooc_boost.data.schema import Column, Schema
from ooc_boost.errors import InputError, suggest_name
from ooc_boost.sources.parts import ROLES
from ooc_boost.sources.source import ScanOptions
from ooc_boost.sources.table.nesting import EMPTY_LIST, UNSUPPORTED, Leaf, format_ignore_flag, list_parents
from ooc_boost.sources.values import MAX_COLUMNS

_LABEL_KINDS = {"category": "text", "boolean": "boolean"}
_PLURALS = {"category": "text", UNSUPPORTED: "nested values"}


def describe_kind(kind: str) -> str:
    return _PLURALS.get(kind, f"{kind}s")


def is_named(name: str, names: Collection[str]) -> bool:
    """Return whether `names` has this column, or a struct or list that contains it."""
    return name in names or any(parent in names for parent in list_parents(name))


def get_target_names(scan_options: ScanOptions, given: Collection[str] = ()) -> dict[str, str]:
    """Return the column to read for each required target that is not `given` separately."""
    roles = ROLES if scan_options.with_targets else ("offset",)
    names = {
        role: getattr(scan_options.schema or scan_options.options, role)
        for role in roles
        if role not in given
    }
    return {role: name for role, name in names.items() if name is not None}


def drop_index_columns(
    leaves: dict[str, Leaf], index: Collection[str], scan_options: ScanOptions
) -> dict[str, Leaf]:
    """Remove the index columns, except those that the user or the schema names."""
    named = get_named_columns(scan_options)
    return {name: leaf for name, leaf in leaves.items() if name not in index or name in named}


def get_named_columns(scan_options: ScanOptions) -> set[str]:
    options = scan_options.options
    named = {
        *get_target_names(scan_options).values(),
        *scan_options.keep,
        *options.ignore,
        *options.categorical,
    }
    return named | {column.name for column in scan_options.known_columns}


def get_known_names(scan_options: ScanOptions) -> dict[str, None]:
    """Return the ordered set of the names in the options and the schema, and of their structs and lists."""
    names = sorted(get_named_columns(scan_options))
    return dict.fromkeys([*names, *(parent for name in names for parent in list_parents(name))])


def resolve_column_options(scan_options: ScanOptions, names: Collection[str]) -> ScanOptions:
    """Complete the options that name columns, given the `names` that the data has.

    --ignore a,b stands for two columns if there is none of that name. The targets and ignored columns of an
    earlier schema apply where the data has them, unless an option gives them another role.
    """

    def split(items: tuple[str, ...]) -> tuple[str, ...]:
        result: list[str] = []
        for item in items:
            parts = [part.strip() for part in item.split(",")]
            result += parts if item not in names and all(part in names for part in parts) else [item]
        return tuple(result)

    options = scan_options.options
    options = replace(options, ignore=split(options.ignore), categorical=split(options.categorical))
    if (earlier := scan_options.earlier_schema) is not None and scan_options.is_training:
        unused = set(names) - {*options.ignore, *(getattr(options, role) for role in ROLES)}
        inherited = [
            role for role in ROLES if getattr(options, role) is None and getattr(earlier, role) in unused
        ]
        ignored = [
            name
            for name in earlier.input_options.get("ignore", ())
            if name in unused and name not in options.categorical
        ]
        options = replace(
            options,
            ignore=(*options.ignore, *ignored),
            **{role: getattr(earlier, role) for role in inherited},
        )
        if "offset" in inherited and earlier.has_exposure:
            options = replace(options, exposure=earlier.offset)
        if (
            earlier.label_kind == "text"
            and options.label == earlier.label
            and options.label not in (None, *options.categorical)
        ):
            options = replace(options, categorical=(*options.categorical, str(options.label)))
    return replace(scan_options, options=options)


def check_column_count(count: int, origin: str, *, is_lower_bound: bool = False) -> None:
    if count > MAX_COLUMNS:
        amount = f"{'at least ' * is_lower_bound}{count:,}"
        raise InputError(f"{origin} has {amount} columns; the limit is {MAX_COLUMNS:,}. Use LibSVM.")


def check_names(names: Iterable[str], origin: str) -> None:
    counts = Counter(names)
    check_column_count(len(counts), origin)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise InputError(f"{origin} has more than one column named {repeated[0]!r}. Rename one.")


def find_common_kind(kinds: Collection[str | None]) -> str | None:
    """Return the kind as which columns of all these kinds can be read, or UNSUPPORTED."""
    known = set(kinds) - {None}
    if len(known) <= 1:
        return next(iter(known), None)
    if known == {"boolean", "number"}:
        return "number"
    return "timestamp" if known == {"date", "timestamp"} else UNSUPPORTED


def resolve_schema(
    leaves: Mapping[str, Leaf], scan_options: ScanOptions, origin: str, given: Collection[str] = ()
) -> Schema:
    """Return the schema under which to read these columns. `origin` names the data in messages."""
    options, schema = scan_options.options, scan_options.schema
    if schema is not None and schema.columns is None:
        raise InputError(
            f"{origin} is a table with named columns, but training had numbered features. "
            "Give the data as LibSVM or as an array."
        )
    known = {*leaves, *(leaf.root for leaf in leaves.values())}
    targets = get_target_names(scan_options, given)

    def require(name: str, purpose: str, available_names: Collection[str]) -> None:
        if name not in available_names:
            shown = ", ".join(list(leaves)[:8]) + ", ..." * (len(leaves) > 8)
            hint = suggest_name(name, leaves) or f" Its columns are {shown}."
            raise InputError(f"{origin} has no column {name!r}, {purpose}.{hint}")

    if scan_options.with_targets and "label" not in (*targets, *given):
        raise InputError(f"Name the column of {origin} to predict with --label.")
    has_exposure = options.exposure is not None if schema is None else schema.has_exposure
    for role, name in targets.items():
        role = "exposure" if role == "offset" and has_exposure else role
        require(name, f"which is the {role}", leaves)
        kind = leaves[name].kind
        if kind == UNSUPPORTED or (kind == "category" and role not in ("label", "group")):
            raise InputError(f"Column {name!r} holds {describe_kind(kind)}, so it cannot be the {role}.")
    for name in scan_options.keep:
        require(name, "which --keep names", known)

    if schema is None:
        prefixes = {parent for name in leaves for parent in list_parents(name)}
        for flag in ("ignore", "categorical"):
            for name in getattr(options, flag):
                require(name, f"which --{flag} names", known | prefixes)
        for name in options.ignore:
            # The schema could not tell such a list from a shorter one.
            if name in leaves and leaves[name].root != name and name.rpartition(".")[2].isdecimal():
                raise InputError(
                    f"{name!r} is an item of a list, and only a whole list can be left out. Pass "
                    f"{format_ignore_flag(name)}."
                )
        label_kind = leaves[targets["label"]].kind if "label" in targets else None
        if targets.get("label") in options.categorical:
            label_kind = "category"
        schema = scan_options.create_schema(
            columns=scan_options.known_columns,
            **{role: getattr(options, role) for role in ROLES},
            label_kind=_LABEL_KINDS.get(label_kind or "", "number"),
        )
    old = schema.columns or ()
    if not scan_options.extend:
        # These represent their items, which are found missing or invalid when they are read.
        lists = {name for name, leaf in leaves.items() if leaf.kind in (EMPTY_LIST, UNSUPPORTED)}
        for column in old:
            if column.name not in leaves and not is_named(column.name, lists):
                require(column.name, "which training had", ())
    if not scan_options.is_training:
        return schema

    for column in old if scan_options.base else ():
        is_target = column.name in targets.values()
        if (
            is_target
            or is_named(column.name, options.ignore)
            or (is_named(column.name, options.categorical) > column.categorical)
        ):
            raise InputError(
                f"Column {column.name!r} is a feature of the model to continue, so no option can change it."
            )
    used_names = {column.name for column in old} | {
        getattr(schema, role) for role in ROLES if role not in given
    }
    used_names |= {getattr(options, role) for role in ROLES}
    new = [
        _create_column(name, leaf, options.categorical)
        for name, leaf in leaves.items()
        if name not in used_names and leaf.kind != EMPTY_LIST and not is_named(name, options.ignore)
    ]
    if not old and not new:
        raise InputError(f"{origin} has no feature column besides the label and those left out.")
    check_names((column.name for column in (*old, *new)), origin)
    return replace(schema, columns=(*old, *new))


def _create_column(name: str, leaf: Leaf, categorical: Collection[str]) -> Column:
    if leaf.kind == UNSUPPORTED:
        raise InputError(
            f"Column {name!r} cannot be a feature: of nested columns, only structs and lists of one length "
            f"can, with at most {MAX_COLUMNS:,} items. Pass {format_ignore_flag(name)}."
        )
    if is_named(name, categorical):
        return Column(name, "category")
    return Column(name, "number" if leaf.kind in (None, "boolean") else str(leaf.kind))
