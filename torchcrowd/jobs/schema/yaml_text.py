"""YAML whose scalars stay text, so that the schema decides their types: `no`, `007` and `1e-3` mean what they say."""

from typing import Any, ClassVar

import yaml

from torchcrowd.errors import InputError

MAX_DEPTH = 20
MAX_VALUES = 100_000  # counted with aliases expanded
KEPT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")


class _TextLoader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag in KEPT_TAGS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def parse_yaml(text: str, source: object) -> Any:
    """Nested dicts and lists of text and None."""
    try:
        _check_size(text, source)
        _check_keys(yaml.compose(text, _TextLoader), source)
        return yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(
            f"{source}{line}: not valid YAML ({error.problem}). Indent with spaces; put Windows paths, and values "
            "with punctuation, in single quotes."
        ) from error
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(
            f"{source}: not valid YAML ({' '.join(str(error).split())}). Save it as UTF-8 text."
        ) from error


def _check_size(text: str, source: object) -> None:
    """Walk the parser's events, which builds nothing, and count what the document would expand to."""
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    total = 0
    for event in yaml.parse(text, _TextLoader):
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in opened):
                raise InputError(f"{source}: the alias *{event.anchor} is inside itself. Remove it.")
            total += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.ScalarEvent):
            total += 1
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = total - before
        if len(opened) > MAX_DEPTH or total > MAX_VALUES:
            raise InputError(
                f"{source} is past the limits of {MAX_DEPTH} levels of nesting and {MAX_VALUES:,} values, "
                "aliases expanded. Simplify it."
            )


def _check_keys(node: yaml.Node | None, source: object) -> None:
    """PyYAML would silently keep the last of two equal keys."""
    if not isinstance(node, yaml.MappingNode):
        return
    seen = set()
    for key, value in node.value:
        if str(key.value) in seen:
            raise InputError(f"{source}, line {key.start_mark.line + 1}: {key.value} is set twice. Keep one.")
        seen.add(str(key.value))
        _check_keys(value, source)
