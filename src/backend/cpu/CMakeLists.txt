file(GLOB sources CONFIGURE_DEPENDS *.c)
target_sources(keepquant PRIVATE ${sources})

# Compiles the kernels over lanes/${header}.h as kq_tier_${name}. Further arguments are the instruction set's flags.
function(add_tier name header)
  add_library(tier_${name} OBJECT kernels/tier.c)
  target_compile_definitions(tier_${name} PRIVATE KQ_TIER=kq_tier_${name})
  if(NOT header STREQUAL scalar)
    target_compile_definitions(tier_${name} PRIVATE KQ_LANE_HEADER="backend/cpu/lanes/${header}.h")
  endif()
  # The kernels are unusable without inlining and unrolling, whatever the build type.
  target_compile_options(tier_${name} PRIVATE -O2 -fno-tree-vectorize ${ARGN})
  target_sources(keepquant PRIVATE $<TARGET_OBJECTS:tier_${name}>)
endfunction()

add_tier(scalar scalar)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c -mtune=skylake)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  add_tier(avx2 avx2 ${avx2})
  add_tier(avx2_vnni avx2 ${avx2} -mavxvnni)
  add_tier(avx512 avx512 ${avx512})
  add_tier(avx512_vbmi avx512 ${avx512} -mavx512vbmi)
endif()
