import pytest

from benday.base.errors import CompilerBugError
from benday.ir.graph import Graph
from benday.ir.printer import format_graph
from benday.ir.types import FLOAT32, Type
from benday.ir.verifier import verify_graph


def test_the_graph_prints_and_its_verifier_catches_a_changed_type():
    graph = Graph()
    y = (graph.add_input(Type((2,), FLOAT32), "x") * 2).apply("Relu")
    graph.add_outputs([y])
    assert format_graph(graph).splitlines()[1:3] == ["  %1: float32[2] = Mul(%x, 2.0)", "  %2: float32[2] = Relu(%1)"]
    verify_graph(graph, "building")
    y.shape = (3,)
    with pytest.raises(CompilerBugError, match="Relu"):
        verify_graph(graph, "a bad pass")
