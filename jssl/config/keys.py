"""What each config key means, from the comments beside the fields of the dataclasses."""

import ast
import dataclasses
import functools
import inspect
import io
import itertools
import textwrap
import tokenize
import typing
from collections.abc import Iterator
from typing import Any, NamedTuple

from jssl.config import schema

ANY_NAME = "NAME"  # Stands for each entry of a dictionary of sections.


class Key(NamedTuple):
    path: str
    hint: Any
    default: Any  # `dataclasses.MISSING` if it must be given.
    meaning: str


def keys(cls: type, prefix: str = "", defaults: Any = None) -> Iterator[Key]:
    """All keys of a config, in the order of their declaration. A section that can also be a value is a key too."""
    for field in dataclasses.fields(cls):
        hint, path = typing.get_type_hints(cls)[field.name], prefix + field.name
        own = field.default_factory() if callable(field.default_factory) else field.default
        default, meaning = getattr(defaults, field.name, own), _meaning(cls, field.name)
        if meaning or not dataclasses.is_dataclass(hint):
            yield Key(path, hint, default, meaning)
        for option in schema.alternatives(hint):
            inner = typing.get_args(option)[0] if typing.get_origin(option) is tuple else option
            inner = typing.get_args(option)[1] if typing.get_origin(option) is dict else inner
            if isinstance(inner, type) and dataclasses.is_dataclass(inner):
                entry = {dict: f".{ANY_NAME}", tuple: "[]"}.get(typing.get_origin(option), "")
                yield from keys(inner, f"{path}{entry}.", default if isinstance(default, inner) else None)


def _meaning(cls: type, name: str) -> str:
    """A field that only changes a default has the comment of the one that it overrides."""
    found = (_comments(base).get(name) for base in cls.__mro__ if dataclasses.is_dataclass(base))
    return next(filter(None, found), "")


@functools.cache
def _comments(cls: type) -> dict[str, str]:
    """By field: the comment lines just above it, and the comment at its end."""
    source = textwrap.dedent(inspect.getsource(cls))
    tokens = [x for x in tokenize.generate_tokens(io.StringIO(source).readline) if x.type == tokenize.COMMENT]
    texts = {token.start[0]: token.string.lstrip("# ") for token in tokens if "# type:" not in token.string}
    alone = {token.start[0] for token in tokens if token.line.lstrip().startswith("#")}
    comments = {}
    for node in typing.cast(ast.ClassDef, ast.parse(source).body[0]).body:
        if isinstance(node, ast.AnnAssign):
            above = list(itertools.takewhile(alone.__contains__, itertools.count(node.lineno - 1, -1)))
            lines = range(node.lineno - len(above), (node.end_lineno or node.lineno) + 1)
            comments[ast.unparse(node.target)] = " ".join(texts[line] for line in lines if line in texts)
    return comments
