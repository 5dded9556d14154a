"""Who averages with whom at each step, and with what weights.

`W[i, j]` is the weight that rank i gives to what it receives from rank j. Nothing here needs
MPI or torch, and no function communicates.
"""

from ._base import Topology
from ._builtin import get, names
from ._custom import from_function, from_graph, from_matrix
from ._derived import hierarchical
from ._files import from_file
from ._weights import Neighbors

__all__ = [
    "Neighbors",
    "Topology",
    "from_file",
    "from_function",
    "from_graph",
    "from_matrix",
    "get",
    "hierarchical",
    "names",
]
