"""The Triton kernel, and the jobs that it can run.

A program is one warp. It takes one block of columns of one member of the batch, a *strip* of the rows and a *share*
of the terms. It writes only to places that no other program touches, and torch adds those up afterwards. So there are
no atomics and no races, and the same call always gives the same bits.

Each job takes ``(terms, place, given, outputs)``. On a ``triangle``, an entry below the diagonal also stands for its
mirror image.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .terms import BLOCK, WEIGHTS, Terms, add_gradients, add_terms


class Place(NamedTuple):
    """Where a program's work lies."""

    height: tl.constexpr
    """The rows in a tile."""
    n: tl.tensor
    m: tl.tensor
    y_gradients: tl.tensor
    """How many readings of y want their gradient: all of them, or 0."""
    triangle: tl.tensor
    """1 for a triangle, and 0 otherwise."""
    member: tl.tensor
    """Of the batch."""
    block: tl.tensor
    first_row: tl.tensor
    row_step: tl.tensor
    share_slot: tl.tensor
    """Counts through (shares, batch)."""
    strip_slot: tl.tensor
    """Counts through (shares, batch, strips)."""


# By default Triton compiles again for sizes that are 1 or multiples of 16, and for addresses that are not aligned.
# Without that there is one binary for all inputs, so the one that was checked on a small case is the one that runs.
_SIZES = ["n", "m", "readings", "width", "left_count", "term_count", "strips", "triangle", "y_gradients"]


@triton.jit(do_not_specialize=["given", *_SIZES])
def run(
    job: tl.constexpr,
    profile: tl.constexpr,
    radial: tl.constexpr,
    height: tl.constexpr,
    given: tl.tensor,
    outputs: tl.tuple,
    x: tl.tensor,
    y: tl.tensor,
    parameters: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    n: tl.int32,
    m: tl.int32,
    readings: tl.int32,
    width: tl.int32,
    left_count: tl.int32,
    term_count: tl.int32,
    strips: tl.int32,
    triangle: tl.int32,
    y_gradients: tl.int32,
) -> None:
    """The grid is (batch · blocks · strips, shares)."""
    blocks = tl.cdiv(m, BLOCK)
    strip = tl.program_id(0) % strips
    block = tl.program_id(0) // strips % blocks
    member = (tl.program_id(0) // strips // blocks).to(tl.int64)
    share = tl.program_id(1)
    share_slot = share * (tl.num_programs(0) // strips // blocks) + member
    strip_slot = share_slot * strips + strip
    # The strips take the tiles in turn, so that they are equally long on a triangle too.
    first_row = triangle * block * BLOCK + strip * height
    row_step = strips * height

    x_stride = tl.cdiv(n, BLOCK).to(tl.int64) * BLOCK
    y_stride = blocks.to(tl.int64) * BLOCK
    x += member * readings * x_stride
    y += member * readings * y_stride
    parameters += member * (WEIGHTS + width)
    terms_each = tl.cdiv(term_count, tl.num_programs(1))
    first = share * terms_each
    last = tl.minimum(first + terms_each, term_count)
    # Neither tuple may be given a name, since an assignment would turn its constants into tensors.
    job(
        Terms(profile, radial, x, y, x_stride, y_stride, parameters, width, left, right, left_count, first, last),
        Place(height, n, m, y_gradients, triangle, member, block, first_row, row_step, share_slot, strip_slot),
        given,
        outputs,
    )


@triton.jit
def matrix(terms: Terms, place: Place, given: tl.tensor, outputs: tl.tuple) -> None:
    """Writes the values into one output of shape (shares, batch, n, m), and their stretches into a second, if any."""
    columns = _columns(place)
    for start in range(place.first_row, place.n, place.row_step):
        rows = _rows(place, start)
        tiles = add_terms(terms, rows, columns)
        inside, mirrored = _masks(place, rows, columns)
        for number in tl.static_range(len(outputs)):
            tl.store(outputs[number] + _entries(place, place.share_slot, rows, columns), tiles[number], inside)
            if place.triangle:
                tl.store(outputs[number] + _entries(place, place.share_slot, columns, rows), tiles[number], mirrored)


@triton.jit
def matrix_gradients(terms: Terms, place: Place, given: tl.tensor, outputs: tl.tuple) -> None:
    """Given the gradient of the matrix, adds into (shares, batch, strips, parameters + y_gradients, padded m)."""
    columns = _columns(place)
    for start in range(place.first_row, place.n, place.row_step):
        rows = _rows(place, start)
        inside, mirrored = _masks(place, rows, columns)
        upstream = tl.load(given + _entries(place, place.member, rows, columns), inside, other=0)
        upstream += tl.load(given + _entries(place, place.member, columns, rows), mirrored, other=0)
        add_gradients(terms, rows, columns, upstream, _own_gradients(terms, place, outputs[0]), place.y_gradients)


@triton.jit
def diagonal(terms: Terms, place: Place, given: tl.tensor, outputs: tl.tuple) -> None:
    """Writes into (shares, batch, m)."""
    columns = _columns(place)
    values = add_terms(terms, columns, columns)[0]
    tl.store(outputs[0] + place.share_slot * place.m + columns, values, columns < place.m)


@triton.jit
def diagonal_gradients(terms: Terms, place: Place, given: tl.tensor, outputs: tl.tuple) -> None:
    """Given the gradient of the diagonal, adds as ``matrix_gradients`` does."""
    columns = _columns(place)
    upstream = tl.load(given + place.member * place.m + columns, columns < place.m, other=0)
    add_gradients(terms, columns, columns, upstream, _own_gradients(terms, place, outputs[0]), place.y_gradients)


@triton.jit
def product(terms: Terms, place: Place, given: tl.tensor, outputs: tl.tuple) -> None:
    """Given a vector, writes its product with each column into (shares, strips, m). There is no batch.

    On a triangle, what the mirror images add to each row goes into a second output, of shape (shares, blocks, n).
    """
    columns = _columns(place)
    by_column = tl.zeros(columns.shape, given.dtype.element_ty)
    own_rows = outputs[1] + (place.share_slot * tl.cdiv(place.m, BLOCK) + place.block) * place.n
    for start in range(place.first_row, place.n, place.row_step):
        rows = _rows(place, start)
        values = add_terms(terms, rows, columns)[0]
        inside, mirrored = _masks(place, rows, columns)
        terms_of_columns = tl.where(inside, values * tl.load(given + rows, rows < place.n), 0)
        by_column += tl.sum(terms_of_columns, axis=0, keep_dims=True)
        if place.triangle:
            terms_of_rows = tl.where(mirrored, values * tl.load(given + columns, columns < place.m), 0)
            tl.store(own_rows + rows, tl.sum(terms_of_rows, axis=1, keep_dims=True), rows < place.n)
    tl.store(outputs[0] + place.strip_slot * place.m + columns, by_column, columns < place.m)


@triton.jit
def _columns(place: Place) -> tl.tensor:
    return place.block * BLOCK + tl.arange(0, BLOCK)[None, :]


@triton.jit
def _rows(place: Place, start: tl.tensor) -> tl.tensor:
    return start + tl.arange(0, place.height)[:, None]


@triton.jit
def _masks(place: Place, rows: tl.tensor, columns: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Which entries of a tile count, and which of those also stand for their mirror image."""
    inside = (rows < place.n) & (columns < place.m) & (rows >= place.triangle * columns)
    return inside, inside & (place.triangle * rows > columns)


@triton.jit
def _entries(place: Place, slot: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return (slot * place.n + rows) * place.m + columns


@triton.jit
def _own_gradients(terms: Terms, place: Place, gradients: tl.tensor) -> tl.tensor:
    return gradients + place.strip_slot * (WEIGHTS + terms.width + place.y_gradients) * terms.y_stride
