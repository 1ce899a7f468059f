#include "format/codecs.h"

const kq_codebooks kq_host_codebooks = {
    /* clang-format off */
    .iq2_xxs = {
#include "format/codebooks/iq2_xxs.inc"
    },
    .iq2_xs = {
#include "format/codebooks/iq2_xs.inc"
    },
    .iq2_s = {
#include "format/codebooks/iq2_s.inc"
    },
    .iq3_xxs = {
#include "format/codebooks/iq3_xxs.inc"
    },
    .iq3_s = {
#include "format/codebooks/iq3_s.inc"
    },
    .iq1_s = {
#include "format/codebooks/iq1_s.inc"
    },
#ifdef KQ_WITH_FORK_CODEBOOKS
    .iq1_xs = {
#include "format/codebooks/iq1_xs.inc"
    },
    .iq1_xxs = {
#include "format/codebooks/iq1_xxs.inc"
    },
    .iq1_xxxs = {
#include "format/codebooks/iq1_xxxs.inc"
    },
#endif
    /* clang-format on */
};
