"""The one reader of models: what each leaf is, which way it faces, and which layers use it.

`read` answers from the traced loss where there is one, and from names and shapes otherwise.
`Trace` finds the layer calls in a loss, `block_index` says where each lies in its kernel's
matrices, and `capture` returns their inputs and output gradients on a batch.
"""

from _lossax.model.activations import Activations, capture
from _lossax.model.calls import KernelUse, LayerCall
from _lossax.model.layers import BlockIndex, block_index, block_indices, natural_layout
from _lossax.model.leaf import Layout, Leaf, Role, Shape
from _lossax.model.reader import read
from _lossax.model.state import statistic_pairs
from _lossax.model.tracing import Trace

__all__ = [
    "Activations",
    "BlockIndex",
    "KernelUse",
    "LayerCall",
    "Layout",
    "Leaf",
    "Role",
    "Shape",
    "Trace",
    "block_index",
    "block_indices",
    "capture",
    "natural_layout",
    "read",
    "statistic_pairs",
]
