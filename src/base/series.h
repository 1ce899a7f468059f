/* Logarithm and exponential in double precision. libm's last bit differs between machines, so these are series. Of libm
 * they use only exact functions. */
#pragma once

#include <math.h>

static inline double kq_logarithm(double x) {
    int exponent;
    const double mantissa = frexp(x, &exponent), s = (mantissa - 1) / (mantissa + 1);
    double series = 0;
    for (int odd = 39; odd > 0; odd -= 2) series = series * (s * s) + 2.0 / odd;
    return exponent * M_LN2 + s * series;
}

static inline double kq_exponential(double x) {
    const double twos = floor(x / M_LN2), rest = x - twos * M_LN2;
    double series = 1;
    for (int n = 20; n > 0; n--) series = 1 + series * rest / n;
    return ldexp(series, (int)twos);
}
