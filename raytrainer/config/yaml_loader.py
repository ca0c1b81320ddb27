"""Reads the YAML of config files and flags, within limits, and explains what is wrong with it."""

from typing import Any

import yaml

from raytrainer.errors import UserError

MOST_CHARACTERS = 2**21
MOST_VALUES = 100_000
_LONGEST_NUMBER = 1000
_TAG = "tag:yaml.org,2002:"


def load_yaml(content: str | bytes) -> Any:
    """Like `yaml.safe_load`, but all that it returns can be stored as JSON. Any fault is a YAMLError."""
    if len(content) > MOST_CHARACTERS:
        raise _too_large(MOST_CHARACTERS, "bytes")
    try:
        return yaml.load(content, _Loader)
    except RecursionError:
        raise yaml.MarkedYAMLError(problem="it is nested too deeply to be a config") from None


def parse_yaml(content: bytes, origin: object) -> dict[str, Any]:
    """The sections and keys of the config file `origin`."""
    try:
        document = load_yaml(content)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{origin}{line}: {_unseen_cause(error) or error.problem}") from None
    except yaml.YAMLError:
        raise UserError(f"{origin} is not UTF-8 or UTF-16 text; save it as UTF-8") from None
    if not isinstance(document, dict | None):
        raise UserError(f"{origin} must hold sections of keys, such as 'train: {{steps: 100}}'")
    return document or {}


def _unseen_cause(error: yaml.MarkedYAMLError) -> str | None:
    """What an editor does not show."""
    if "'\\t'" in str(error.problem):
        return "YAML takes no tab here; use spaces"
    if error.problem_mark and ":\xa0" in (error.problem_mark.buffer or ""):
        return "a no-break space follows a colon, here or above; use a plain one"
    return None


def _too_large(limit: int, what: str) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(problem=f"it holds over {limit:,} {what}, too many for a config")


class _Loader(yaml.SafeLoader):
    """Keeps dates as text, and refuses a repeated key, where plain YAML would silently drop the first."""

    yaml_constructors = {
        tag: construct
        for tag, construct in yaml.SafeLoader.yaml_constructors.items()
        if tag not in (f"{_TAG}binary", f"{_TAG}set")
    } | dict.fromkeys((f"{_TAG}timestamp", f"{_TAG}value"), yaml.SafeLoader.construct_yaml_str)
    _composed = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        self._composed += 1
        if self._composed > MOST_VALUES:
            raise _too_large(MOST_VALUES, "values")
        return super().compose_node(parent, index)

    def construct_document(self, node: yaml.Node) -> Any:
        """Measure the document with its aliases written out, where a few lines can stand for gigabytes."""
        nodes, characters = [node], 0
        for inner in nodes:
            if isinstance(inner, yaml.MappingNode):
                nodes += [part for pair in inner.value for part in pair]
            elif isinstance(inner, yaml.SequenceNode):
                nodes += inner.value
            elif (characters := characters + len(inner.value)) > MOST_CHARACTERS:
                raise _too_large(MOST_CHARACTERS, "characters once its aliases are written out")
            if len(nodes) > MOST_VALUES:
                raise _too_large(MOST_VALUES, "values")
        return super().construct_document(node)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            if node.tag in (f"{_TAG}int", f"{_TAG}float") and len(node.value) > _LONGEST_NUMBER:
                raise ValueError  # reading it would take time in the square of its length
            return super().construct_object(node, deep)
        except (ValueError, LookupError, OverflowError):
            problem = f"{node.value!s:.40} is no valid {node.tag.removeprefix(_TAG)}; mend it, or quote it"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)
