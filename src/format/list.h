/* The one list of quantized formats. X(name) stands for format/types/name.h and the codec kq_name that it defines. The
 * build reads this file too. */
#pragma once

/* clang-format off */
#ifdef KQ_WITH_FORK_CODEBOOKS
#define KQ_FORK_FORMATS(X) X(iq1_xs) X(iq1_xxs) X(iq1_xxxs)
#else
#define KQ_FORK_FORMATS(X)
#endif

#define KQ_FORMATS(X) \
    X(q4_0) \
    X(q4_1) \
    X(q5_0) \
    X(q5_1) \
    X(q8_0) \
    X(q1_0) \
    X(q2_0) \
    X(q2_k) \
    X(q3_k) \
    X(q4_k) \
    X(q5_k) \
    X(q6_k) \
    X(iq1_s) \
    X(iq1_m) \
    X(iq2_xxs) \
    X(iq2_xs) \
    X(iq2_s) \
    X(iq3_xxs) \
    X(iq3_s) \
    X(iq4_nl) \
    X(iq4_xs) \
    X(tq1_0) \
    X(tq2_0) \
    X(mxfp4) \
    X(nvfp4) \
    KQ_FORK_FORMATS(X)
/* clang-format on */
