"""Elementary functions on lanes, with a relative error under 1e-13 (1e-6 in single precision).

The C library's `exp` and `log` take one number at a time. These are polynomials (Chebyshev interpolants
on the reduced range), so they stay in vector registers.
"""

import math

from trialwise.compiled.jit import step
from trialwise.compiled.lanes import Lanes, frexp, is_single, shift_to_exponent, where

_LN2 = math.log(2)
# Adding one of these leaves the nearest integer, plus the exponent bias, in the low bits.
_DOUBLE_ROUNDER = 1.5 * 2.0**52 + 1023
_SINGLE_ROUNDER = 1.5 * 2.0**23 + 127


@step
def maximum(a: Lanes, b: Lanes) -> Lanes:
    """The larger of two; `b` where either is NaN.

    Args:
        a: Lanes, or a number.
        b: Lanes, or a number.

    Returns:
        Lanes.
    """
    return where(a > b, a, b)


@step
def minimum(a: Lanes, b: Lanes) -> Lanes:
    """The smaller of two; `b` where either is NaN.

    Args:
        a: Lanes, or a number.
        b: Lanes, or a number.

    Returns:
        Lanes.
    """
    return where(a < b, a, b)


@step
def exp(x: Lanes) -> Lanes:
    """e**x for x below 709, or 88 in single precision. Results near underflow are zero, as denormals are slow.

    Args:
        x: Lanes.

    Returns:
        Lanes.
    """
    rounder = _SINGLE_ROUNDER if is_single(x) else _DOUBLE_ROUNDER
    shifted = x * (1 / _LN2) + rounder
    r = x - (shifted - rounder) * _LN2
    if is_single(x):
        series = ((0.00833384723 * r + 0.0418986182) * r + 0.166668864) * r + 0.499991423
    else:
        series = 2.76251024430297e-06 * r + 2.487616403032901e-05
        series = (series * r + 0.00019841208756074503) * r + 0.0013888821677616485
        series = (series * r + 0.008333333353717746) * r + 0.04166666689095707
        series = (series * r + 0.16666666666648303) * r + 0.49999999999797934
    series = (series * r + 1.0) * r + 1.0
    return where(x < (-86.0 if is_single(x) else -707.0), 0.0, series * shift_to_exponent(shifted))


@step
def log(x: Lanes) -> Lanes:
    """ln x for positive, finite x.

    Args:
        x: Lanes.

    Returns:
        Lanes.
    """
    mantissa, exponent = frexp(x)
    s = (mantissa - 1.0) / (mantissa + 1.0)
    z = s * s
    series = (0.19608095639753054 * z + 0.2217424991007749) * z + 0.28572166145875727
    series = ((series * z + 0.3999999489183238) * z + 0.6666666667957926) * z + 1.9999999999999472
    return s * series + exponent * _LN2


@step
def log_add(a: Lanes, b: Lanes) -> Lanes:
    """ln(e**a + e**b).

    Args:
        a: Lanes, or a number.
        b: Lanes, or a number.

    Returns:
        Lanes.
    """
    larger = maximum(a, b)
    return larger + log(1.0 + exp(minimum(a, b) - larger))


@step
def log_sigmoid(x: Lanes) -> Lanes:
    """ln(1 / (1 + e**-x)).

    Args:
        x: Lanes.

    Returns:
        Lanes.
    """
    return 0.0 - log_add(0.0, 0.0 - x)
