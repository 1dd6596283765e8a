"""One representative for each orbit."""

import torch
from torch import Tensor

from .listing import Listing

_MAX_TABLE = 1 << 20


def canonical(listing: Listing, x: Tensor) -> Tensor:
    """The image of each row that lies furthest along a fixed direction, or ``x`` if the group is too large to try.

    An ill-conditioned model magnifies rounding. On this image it at least rounds x and gx alike.
    """
    size = listing.order * listing.width
    if listing.order == 1 or size > _MAX_TABLE or not x.numel():
        return x
    table = torch.tensor(listing.elements(0, listing.order), device=x.device)
    readings = listing.readings(x)
    direction = torch.arange(1, listing.width + 1).to(x).square().sin().expand(table.shape)
    scores = x.new_zeros(listing.order, readings.shape[-1]).scatter_add_(1, table, direction).T
    runs = readings.detach().flatten(0, -2).split(_MAX_TABLE // listing.order)
    furthest = torch.cat([(rows @ scores).argmax(-1) for rows in runs])
    return readings.gather(-1, table[furthest].reshape(x.shape))
