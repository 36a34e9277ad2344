"""Write docs/parameters.md from the declarations of the settings: python -m tools.parameters"""

from pathlib import Path

from ooc_boost.params.groups import GROUPS, iter_declarations

PAGE = Path(__file__).parent.parent / "docs" / "parameters.md"
_TITLES = {
    "TrainParams": "Training",
    "SelectionOptions": "Selection",
    "Resources": "Resources",
    "StoreOptions": "Store",
    "InputOptions": "Input",
}
_INTRODUCTION = """\
# Parameters

<!-- Made by `python -m tools.parameters` from ooc_boost/params/groups.py. -->

A setting has one name: `--max-depth` as a flag, `max_depth` in TOML and in Python. An unknown name is an
error that suggests the nearest one. Flags and keyword arguments override `--config`:

```toml
label = "y"
max_depth = 8
eval_metric = ["logloss", "auc"]
monotone_constraints = { x5 = 1 }
memory = "2GiB"
```

Sizes such as `2GiB` and `2G` count in powers of 1024, and `2GB` in powers of 1000. A repeatable flag is a
list in TOML and in Python. A switch that is not off by default also has a `--no-` form: `--no-pin-pages`.
"""


def render_page() -> str:
    lines = [_INTRODUCTION]
    for group in reversed(GROUPS):
        lines += [f"## {_TITLES[group.__name__]}", "", group.__doc__ or "", ""]
        lines += ["| Name | Default | Meaning |", "|---|---|---|"]
        for name, default, declaration in iter_declarations(group):
            names = ", ".join(f"`{alias}`" for alias in (name, *declaration.aliases))
            meaning, _, stated_default = declaration.help.replace("|", "\\|").partition(" Default: ")
            if default is None or default == ():
                default_text = stated_default.removesuffix(".")
            else:
                default_text = f"`{str(default).lower() if isinstance(default, bool) else default}`"
            if declaration.repeated:
                meaning += " Repeatable."
            lines.append(f"| {names} | {default_text} | {meaning} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8")
