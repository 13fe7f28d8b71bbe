"""A digest of what a spec says, blind to its layout and comments. See `attnc.ir.canonical`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from attnc.frontend.modules import File
from attnc.ir.canonical import Digester
from attnc.syntax import tree

# Each node's first field is its span.
_KINDS: Mapping[type, str] = {
    tree.Literal: "Literal - value",
    tree.Name: "Name - text",
    tree.Parenthesised: "Parenthesised - inner",
    tree.List: "List - items",
    tree.Comprehension: "Comprehension - item name over",
    tree.Unary: "Unary - operator operand",
    tree.Binary: "Binary - operator left right",
    tree.Choice: "Choice - condition then otherwise",
    tree.Argument: "Argument - name value",
    tree.Call: "Call - function arguments",
    tree.Index: "Index - owner index",
    tree.Member: "Member - owner name",
    tree.Parameter: "Parameter - name default",
    tree.Function: "Function - parameters result",
    tree.Definition: "Definition - keyword name value",
    tree.Check: "Check - condition action",
    tree.Body: "Body - definitions result",
    tree.Within: "Within - prefix body",
    tree.InF32: "InF32 - body",
    tree.Field: "Field - name value",
    tree.Block: "Block - keyword name fields",
    tree.Import: "Import - path",
    tree.Version: "Version -",
    tree.ReaderLabel: "ReaderLabel -",
    tree.Module: "Module - statements",
}


def wording(files: Iterable[File]) -> str:
    """Of the user's own files. The stdlib is left out, since it changes with attnc."""
    return Digester(_KINDS)([file.module for file in files if not file.in_stdlib])
