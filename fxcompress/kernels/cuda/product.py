"""The matrix kernel. It computes weight @ inputs.T, not inputs @ weight.T.

A tensor core takes only its first operand from registers, where weights are dequantized, and that operand has at least
64 rows on sm_90. The second may have 16, so few tokens waste little.
"""

import triton
import triton.language as tl

from fxcompress.kernels.cuda.results import store_results
from fxcompress.kernels.cuda.weights import half_tile, load_codes, zero_of

_BAND = tl.constexpr(8)
"""Token tiles that run side by side, so that the level 2 cache serves most reads of both operands."""

_CROWDED = tl.constexpr(32 * 128)
"""Sums to a warp that fill half of its registers."""


@triton.jit
def _awaited(sums: tl.tensor) -> tl.tensor:
    """Reading the sums makes Triton wait for their product, and the move itself is compiled away.

    On sm_90, Triton 3.6 otherwise dequantizes the next step into registers that the tensor cores are still reading
    (its issue 9433).
    """
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [sums], dtype=tl.float32, is_pure=True, pack=1)


@triton.jit(do_not_specialize=["token_count"])
def product_kernel(
    inputs: tl.tensor,
    token_scales: tl.tensor,
    token_sums: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    token_count: tl.tensor,
    operands: tl.tuple,
    formula: tl.constexpr,
    layout: tl.constexpr,
    tiling: tl.constexpr,
    groups: tl.constexpr,
) -> None:
    """8-bit inputs meet the codes as they are; 16-bit ones meet dequantized weights.

    With more than one part, each takes a share of the columns, and `out` gets the partial sums [tokens, parts, rows].
    There is then no `formula`: it comes with the kernel that adds them up.
    """
    dtype: tl.constexpr = inputs.dtype.element_ty
    tile_rows: tl.constexpr = tiling.rows
    tile_tokens: tl.constexpr = tiling.tokens
    width: tl.constexpr = tiling.columns // tiling.products
    group_rows: tl.constexpr = layout.rows // groups
    row_tiles: tl.constexpr = (group_rows + tile_rows - 1) // tile_rows
    depth: tl.constexpr = layout.input_columns
    steps: tl.constexpr = (depth + tiling.columns - 1) // tiling.columns
    program, part = tl.program_id(0), tl.program_id(1)
    token_tiles = tl.cdiv(token_count, tile_tokens)
    token_tile, row_tile = tl.swizzle2d(program // row_tiles, program % row_tiles, token_tiles, row_tiles, _BAND)
    rows = row_tile.to(tl.int64) * tile_rows + tl.arange(0, tile_rows)
    first_token = token_tile.to(tl.int64) * tile_tokens
    tokens = first_token + tl.arange(0, tile_tokens)
    if groups > 1:
        group = tl.program_id(2).to(tl.int64)
        rows = tl.where(rows < group_rows, rows + group * group_rows, layout.rows)
        inputs += group * token_count * depth
        token_scales += group * token_count
        if token_sums is not None:
            token_sums += group * token_count
    real_rows = tl.minimum(rows, layout.rows - 1)
    is_token = tl.arange(0, tile_tokens)[None, :] < token_count - token_tile * tile_tokens

    sums = tl.zeros((tile_rows, tile_tokens), tl.int32 if dtype == tl.int8 else tl.float32)
    for step in range(steps * part // tiling.parts, steps * (part + 1) // tiling.parts):
        for product in tl.static_range(tl.constexpr(tiling.products)):
            start = step * tiling.columns + product * width
            columns = start + tl.arange(0, width)[:, None]
            inside = is_token if depth % tiling.columns == 0 else is_token & (columns < depth)
            x = tl.load(inputs + tokens[None, :] * depth + columns, mask=inside, other=0.0)
            if dtype.primitive_bitwidth == 8:
                # sm_90 sums fp8 products in 14 bits or so, so each step's sum is moved to float32.
                codes = load_codes(weight, layout, real_rows, start, width, dtype)
                sums = tl.dot(codes, x, sums, out_dtype=sums.dtype, max_num_imprecise_acc=width if layout.fp8 else 0)
            else:
                sums = _awaited(tl.dot(half_tile(weight, layout, real_rows, start, width, dtype), x, sums))
    if token_sums is not None:
        signed_zeros = zero_of(tl.load(weight + layout.grid + real_rows)) - 128
        signed_zeros = tl.where(part == 0, signed_zeros, 0)[:, None]
        sums -= signed_zeros * tl.load(token_sums + tokens[None, :], mask=is_token, other=0)

    if formula is not None and tile_rows * tile_tokens >= _CROWDED * tiling.warps:
        # A formula on all of the sums at once would spill, so it takes a quarter of the tokens at a time.
        early, late = tl.split(sums.reshape(tile_rows, 2, 2, tile_tokens // 4).permute(0, 3, 2, 1))
        quarters = tl.split(early) + tl.split(late)
        for quarter in tl.static_range(4):
            values = quarters[quarter].to(tl.float32)
            taken = first_token + tile_tokens // 4 * quarter + tl.arange(0, tile_tokens // 4)
            store_results(values, rows, taken, token_count, token_scales, weight, bias, out, operands, formula, layout)
    elif tiling.parts == 1:
        values = sums.to(tl.float32)
        store_results(values, rows, tokens, token_count, token_scales, weight, bias, out, operands, formula, layout)
    else:
        addresses = out + (tokens[None, :] * tiling.parts + part) * layout.rows + rows[:, None]
        tl.store(addresses, sums.to(tl.float32), mask=is_token & (rows < layout.rows)[:, None])
