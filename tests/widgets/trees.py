"""Reading and clicking what a Markup widget shows, without a browser."""

import ast
import time

import numpy as np


def nodes(tree):
    for node in getattr(tree, "tree", tree):
        if isinstance(node, dict):
            yield node
            yield from nodes(node["children"])


def text_of(tree):
    return "".join(node if isinstance(node, str) else text_of(node["children"]) for node in getattr(tree, "tree", tree))


def find(markup, **attributes):
    return next(node for node in nodes(markup) if attributes.items() <= node["attributes"].items())


def click(markup, label):
    clickable = (node for node in nodes(markup) if "action" in node)
    target = next(node for node in clickable if label in (node["attributes"].get("aria-label"), text_of([node])))
    markup.act(*target["action"])


def plots(markup):
    return [node["plot"] for node in nodes(markup) if "plot" in node]


def lines_of(plot):
    return [(np.frombuffer(line["x"]).tolist(), np.frombuffer(line["y"]).tolist()) for line in plot["lines"]]


def run_code(code, **names):
    """As a cell would: its names, and the value of its last line."""
    *statements, last = ast.parse(code).body
    exec(compile(ast.Module(statements, []), "cell", "exec"), names)
    return names, eval(ast.unparse(last), names)


def eventually(condition):
    deadline = time.monotonic() + 30
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found
