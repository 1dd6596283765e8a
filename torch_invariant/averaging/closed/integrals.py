"""Integrals over rotations, scaled so that they cannot overflow. Like profiles, they run on tensors and on lanes."""

from typing import Any

from ..operations import Values, decay, log1p, root


def over_sphere(least: Values, z: Values, setting: Any) -> Values:
    """``exp(-least)`` times the mean of ``exp(z (cos θ - 1))`` over a sphere, a scaled Bessel function ``I``.

    Debye's expansion holds for every ``z`` at a high order. A recurrence with positive terms leads down from there.
    """
    order, steps, series, next_series = setting
    exponent, growth, value = _debye(z, order, series)
    next_exponent, _, higher = _debye(z, order + 1.0, next_series)
    shrink, higher = 1.0 / (1.0 + growth), higher * decay(next_exponent - exponent)
    for step in range(steps):
        nu = order - step
        value, higher = (value + z * z * higher * (0.25 / (nu * (nu + 1.0)))) * shrink, value * shrink
    return value * decay(least + exponent - log1p(growth) * steps)


def _debye(z: Values, order: float, series: Any) -> tuple[Values, Values, Values]:
    """The function of this order is ``exp(-exponent) · amplitude``, and shrinks by about ``1 + growth`` an order."""
    radius = root(z * z + order * order)
    growth, ratio = z * z / ((radius + order) * (2.0 * order)), order / radius
    total = ratio * series[0]
    for index in range(1, len(series) - 1):
        total = (total + series[index]) * ratio
    exponent = (log1p(growth) + 1.0 - order / (radius + z)) * order
    return exponent, growth, (total + series[len(series) - 1]) * root(ratio)


def over_space(least: Values, a: Values, b: Values, c: Values, d: Values, contour: Any) -> Values:
    """``exp(-least)`` times the mean of ``exp(-a q₁² - b q₂² - c q₃² - d q₄²)`` over unit quaternions.

    That mean is the inverse Laplace transform of ``1 / √((z + a)(z + b)(z + c)(z + d))``, taken along a contour.
    """
    total = least * 0.0
    for node in range(len(contour)):
        x, y = contour[node, 0], contour[node, 1]
        (p, p_size), (q, q_size) = _inverse_root(a + x, y), _inverse_root(b + x, y)
        (r, r_size), (s, s_size) = _inverse_root(c + x, y), _inverse_root(d + x, y)
        real, imaginary = p * q - y * y, (p + q) * -y
        other_real, other_imaginary = r * s - y * y, (r + s) * -y
        real, imaginary = (
            real * other_real - imaginary * other_imaginary,
            real * other_imaginary + imaginary * other_real,
        )
        size = p_size * q_size * r_size * s_size * root(p * q * r * s)
        total = total + (real * contour[node, 3] + imaginary * contour[node, 2]) / size
    return total * decay(least)


def _inverse_root(x: Values, y: float) -> tuple[Values, Values]:
    """``p`` and ``size`` such that ``1 / √(x + iy)`` is ``(p - iy) / (size √(2p))``."""
    size = root(x * x + y * y)
    return size + x, size
