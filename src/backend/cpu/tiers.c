/* Which tiers this processor runs. */
#include <errno.h>
#include <string.h>

#include "backend/cpu/cpu.h"

typedef enum {
    AVX2 = 1,
    AVX_VNNI = 2,
    AVX512_VNNI = 4,
    AVX512_VBMI = 8,
    AMX = 16,
    DOT_PRODUCT = 32,
    I8MM = 64
} feature;

extern const kq_tier kq_tier_scalar, kq_tier_avx2, kq_tier_avx2_vnni, kq_tier_avx512, kq_tier_avx512_vbmi, kq_tier_amx;
extern const kq_tier kq_tier_neon, kq_tier_i8mm;

/* A name stands for the first of its rows that the processor has the features for. The plain names let a machine with
 * the optional instructions test the code for machines without. */
static const struct {
    kq_tier_choice choice;
    unsigned features;
} builds[] = {
#ifdef __x86_64__
    {{"amx", &kq_tier_amx, "AMX, and AVX-512 with VNNI and VBMI"}, AVX2 | AVX512_VNNI | AVX512_VBMI | AMX},
    {{"avx512", &kq_tier_avx512_vbmi, "AVX-512 with VNNI and VBMI"}, AVX2 | AVX512_VNNI | AVX512_VBMI},
    {{"avx512", &kq_tier_avx512, "AVX-512 with VNNI"}, AVX2 | AVX512_VNNI},
    {{"avx512-plain", &kq_tier_avx512, "AVX-512 with VNNI"}, AVX2 | AVX512_VNNI},
    {{"avx2", &kq_tier_avx2_vnni, "AVX2 with FMA, F16C and AVX-VNNI"}, AVX2 | AVX_VNNI},
    {{"avx2", &kq_tier_avx2, "AVX2 with FMA and F16C"}, AVX2},
    {{"avx2-plain", &kq_tier_avx2, "AVX2 with FMA and F16C"}, AVX2},
#elif defined(__aarch64__)
    {{"i8mm", &kq_tier_i8mm, "NEON with dot products and 8-bit matrix products"}, DOT_PRODUCT | I8MM},
    {{"neon", &kq_tier_neon, "NEON with dot products"}, DOT_PRODUCT},
#endif
    {{"scalar", &kq_tier_scalar, "portable C"}, 0},
};

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { SUPPORTED_STATE = 0x1021, REQUEST_STATE = 0x1023, TILE_DATA = 18 }; /* of arch_prctl */

static bool has_amx(void) {
    enum { TILES_AND_BYTE_DOTS = 3 << 24 };
    unsigned a, b, c, d;
    uint64_t state = 0;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & TILES_AND_BYTE_DOTS) == TILES_AND_BYTE_DOTS &&
           !syscall(SYS_arch_prctl, SUPPORTED_STATE, &state) && state >> TILE_DATA & 1;
}

/* The builtin also asks whether the system saves the registers, but not every compiler's knows F16C and AVX-VNNI. */
static unsigned processor_features(void) {
    unsigned features = 0, a, b, c, d;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __get_cpuid(1, &a, &b, &c, &d) &&
        c & bit_F16C)
        features |= AVX2;
    if (__get_cpuid_count(7, 1, &a, &b, &c, &d) && a & 1 << 4) features |= AVX_VNNI;
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni"))
        features |= AVX512_VNNI;
    if (__builtin_cpu_supports("avx512vbmi")) features |= AVX512_VBMI;
    if (has_amx()) features |= AMX;
    return features;
}
#elif defined(__aarch64__)
#include <sys/auxv.h>

static unsigned processor_features(void) {
    return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? DOT_PRODUCT : 0) | (getauxval(AT_HWCAP2) & HWCAP2_I8MM ? I8MM : 0);
}
#else
static unsigned processor_features(void) { return 0; }
#endif

bool kq_tier_at(size_t index, kq_tier_choice *choice) {
    const unsigned features = processor_features();
    /* Those that run come first, and then the others. */
    for (int wanted = 1; wanted >= 0; wanted--)
        for (size_t row = 0, end; row < KQ_COUNT(builds); row = end) {
            for (end = row + 1; end < KQ_COUNT(builds) && !strcmp(builds[end].choice.name, builds[row].choice.name);)
                end++;
            while (row + 1 < end && builds[row].features & ~features) row++;
            const bool runs = !(builds[row].features & ~features);
            if (runs != wanted || index--) continue;
            *choice = builds[row].choice;
            if (!runs) choice->tier = NULL;
            return true;
        }
    return false;
}

kq_status kq_start_tier(const kq_tier *tier) {
#ifdef __x86_64__
    /* Only now, because it makes the whole process's signal frames larger. */
    if (tier == &kq_tier_amx && syscall(SYS_arch_prctl, REQUEST_STATE, TILE_DATA))
        return kq_fail(KQ_ERROR_DEVICE, "the system refuses AMX (%s); cpu:avx512 works without it", strerror(errno));
#endif
    tier->prepare();
    return KQ_OK;
}
