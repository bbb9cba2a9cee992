"""Show a layout. Where it has more blocks than there is room for, a cell stands for a square of them."""

from typing import TYPE_CHECKING

import numpy as np

from fxcompress.formats.block_index import BlockIndex
from fxcompress.formats.quantized import ceil_div

if TYPE_CHECKING:
    from PIL.Image import Image

_TEXT_CELLS, _PIXELS, _GAP, _HEADS_ACROSS = 64, 512, 8, 4


def _shares(index: BlockIndex, most_cells: int) -> np.ndarray:
    """[heads, cells, cells]: the share of each cell's blocks that is live."""
    side = ceil_div(index.rows, most_cells)
    cells = ceil_div(index.rows, side)
    heads, rows, columns = index.coordinates()
    live = np.bincount((heads * cells + rows // side) * cells + columns // side, minlength=index.heads * cells**2)
    sizes = np.bincount(np.arange(index.rows) // side)
    return live.reshape(-1, cells, cells) / np.outer(sizes, sizes)


def text(index: BlockIndex, heads: int) -> str:
    """ "#" is live, "." is not, and "+" is a cell with some of each."""
    lines = []
    for head, shares in enumerate(_shares(index, _TEXT_CELLS)):
        alike = range(head, heads, index.heads)
        lines.append("all heads" if index.heads == 1 else f"head{'s' * (len(alike) > 1)} {', '.join(map(str, alike))}")
        lines += map("".join, np.array(list(".+#"))[(shares > 0).astype(int) + (shares == 1)])
    return "\n".join(lines)


def image(index: BlockIndex) -> "Image":
    from PIL import Image

    shares = _shares(index, _PIXELS)
    zoom, across = _PIXELS // shares.shape[1], min(index.heads, _HEADS_ACROSS)
    # One live block in a large cell must still show.
    shades = np.where(shares > 0, 170 - 150 * shares, 240).astype(np.uint8).repeat(zoom, 1).repeat(zoom, 2)
    framed = np.pad(shades, ((0, -index.heads % across), (_GAP, _GAP), (_GAP, _GAP)), constant_values=255)
    return Image.fromarray(np.block([list(row) for row in np.split(framed, len(framed) // across)]))
