"""Read a preset: a YAML mapping from Megatron's flags to their values."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import NamedTuple

import yaml

from mindspeed_rope.errors import ParametersInvalid


class Setting(NamedTuple):
    """A flag's values as they would be typed, and where they came from."""

    values: list[str]
    origin: str

    @property
    def truth(self) -> bool | None:
        """The value as a switch's. None if it is not yes or no."""
        return yaml.SafeLoader.bool_values.get(" ".join(self.values).lower())


def read_preset(path: Path) -> dict[str, Setting]:
    """The preset's settings by flag name, such as "num-layers".

    Values stay text for Megatron's parser to convert: YAML would take `1e-3` for a string and
    `010` for eight.
    """
    try:
        root = yaml.compose(path.read_bytes())
    except OSError as error:
        raise ParametersInvalid(f"cannot read preset {path}: {error.strerror}") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ParametersInvalid(f"preset {path}{line}: not valid YAML: {error.problem}") from error
    except yaml.reader.ReaderError as error:
        raise ParametersInvalid(
            f"preset {path} is not UTF-8 text ({error.reason} at position {error.position})"
        ) from error
    except RecursionError:
        raise ParametersInvalid(f"preset {path}: a flag's value is nested too deeply") from None
    if not isinstance(root, yaml.MappingNode):
        raise ParametersInvalid(f"preset {path} must hold lines of the form 'flag-name: value'")

    settings: dict[str, Setting] = {}
    for key, value in root.value:
        origin = f"preset {path}, line {key.start_mark.line + 1}"
        items = value.value if isinstance(value, yaml.SequenceNode) else [value]
        if not all(isinstance(node, yaml.ScalarNode) for node in (key, *items)):
            raise ParametersInvalid(f"{origin}: a flag takes a value or a list, not nested entries")
        name = key.value.lstrip("-").replace("_", "-")
        if name in settings:
            raise ParametersInvalid(f"{origin}: {name} is set twice")
        if not items or any(map(_is_null, items)):
            raise ParametersInvalid(
                f"{origin}: {name} has no value; give it one (true, for a switch) or remove it"
            )
        settings[name] = Setting([_expanded(item.value, origin) for item in items], origin)
    return settings


def _is_null(node: yaml.ScalarNode) -> bool:
    return node.tag == "tag:yaml.org,2002:null" or (node.value == "None" and not node.style)


def _expanded(value: str, origin: str) -> str:
    """`value` as a shell would pass it on: with `~` and environment variables filled in."""
    for name in re.findall(r"\$\{?([A-Za-z_]\w*)", value):
        if name not in os.environ:
            raise ParametersInvalid(f"{origin}: the environment variable {name} is not set")
    return os.path.expandvars(os.path.expanduser(value))
