/* A tier. The build compiles this file once for each, with its lanes and its name. */
#include "backend/cpu/kernels/attention.h"
#include "backend/cpu/kernels/ceilings.h"
#include "backend/cpu/kernels/choose.h"
#include "backend/cpu/kernels/delta.h"
#include "backend/cpu/kernels/embed.h"
#include "backend/cpu/kernels/products.h"

const kq_tier KQ_TIER = {
    .lanes = LANES,
    .tile_rows = TILE_ROWS,
    .tile_tokens = WIDEST_TOKENS,
    .input_slab_bytes = sizeof(input_slab),
    .prepare = prepare_codebooks,
    .quantize = quantize,
    .multiply = multiply,
    .remember = remember,
    .attend = attend,
    .merge = merge,
    .embed = embed,
    .delta = delta,
    .route = route,
    .combine = combine,
    .pick = pick,
    .read = read_memory,
    .byte_dots = byte_dots,
};
