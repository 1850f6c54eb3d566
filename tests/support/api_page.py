"""Makes docs/api.md from the public docstrings. Signatures come from the source, which no library's version changes."""

import ast
import inspect
import re
import textwrap
from pathlib import Path

import pallas_ops

PATH = Path(__file__).parents[2] / "docs" / "api.md"
MODULES = pallas_ops, pallas_ops.nnx, pallas_ops.linen, pallas_ops.equinox, pallas_ops.convert
HEAD = "# API reference\n\n`python -m tests.support.api_page` makes this page from the docstrings."


def _node(value):
    return ast.parse(inspect.getsource(value)).body[0]


def _signature(name, function):
    arguments = re.sub(r"^self(, )?", "", ast.unparse(function.args))
    result = "" if function.name == "__init__" else f" -> {ast.unparse(function.returns)}"
    return f"{name}({arguments}){result}".replace("_arrays.Weights", "dict[str, jax.Array | None]")


def _code(signature):
    unbroken = re.sub(r"(?<!,) ", "\0", signature).replace("\0->", " ->").replace(", jax.Array]", ",\0jax.Array]")
    lines = textwrap.wrap(unbroken, 120, subsequent_indent="    ", break_long_words=False)
    return "```py\n" + "\n".join(lines).replace("\0", " ") + "\n```"


def _prose(node):
    """The docstring as Markdown, without its example."""
    text = (ast.get_docstring(node) or "").partition("\nExample:\n")[0].replace("::\n", ":\n")
    text = re.sub(r"^  ([\w*]+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    return (
        text.replace("Args:\n", "").replace("Returns:\n  ", "**Returns:** ").replace("Raises:", "**Raises:**").strip()
    )


def _class(name, kind):
    own = [_node(base) for base in reversed(kind.__mro__) if base.__module__ == kind.__module__]
    members = [member for node in own for member in node.body]
    methods = {member.name: member for member in members if isinstance(member, ast.FunctionDef)}
    fields = [ast.unparse(member).replace(" = ", "=") for member in members if isinstance(member, ast.AnnAssign)]
    fields = ["*" if field.startswith("_:") else field for field in fields if not re.match(r"_\w", field)]
    if "__init__" in methods:
        parts = [_code(_signature(name, methods["__init__"]))]
    else:  # a dataclass, whose first fields may be Flax's
        parts = [_code(f"{name}({', '.join(fields if '*' in fields else ['...', *fields])})")]
    parts.append(_prose(own[-1]))
    if own[0].type_params:
        if name != "GRU":  # whose arguments it has
            return parts[1:]
        types = dict(
            zip((p.name for p in own[0].type_params), map(ast.unparse, own[1].bases[0].slice.elts), strict=True)
        )
    else:
        types = {}
    for method in (method for key, method in methods.items() if key == "__call__" or not key.startswith("_")):
        signature = re.sub(r"\w+", lambda word: types.get(word[0], word[0]), _signature(method.name, method))
        parts += [_code(f"{name}.{signature}"), _prose(method)]
    return parts


def text():
    parts = [HEAD]
    for module in MODULES:
        parts += [f"## `{module.__name__}`", inspect.getdoc(module)]
        for name in module.__all__:
            if inspect.isclass(value := getattr(module, name)):
                parts += [f"### `{name}`", *_class(name, value)]
            elif not inspect.ismodule(value):
                parts += [f"### `{name}`", _code(_signature(name, _node(value))), _prose(_node(value))]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PATH.write_text(text())
