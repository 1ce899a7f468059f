file(GLOB sources CONFIGURE_DEPENDS *.c)
target_sources(keepquant PRIVATE ${sources})

# Compiles the kernels as kq_tier_${name}. Further arguments are the compiler's flags.
function(compile_tier name)
  add_library(tier_${name} OBJECT EXCLUDE_FROM_ALL kernels/tier.c)
  # The kernels are unusable without inlining and unrolling, whatever the build type.
  target_compile_options(tier_${name} PRIVATE -DKQ_TIER=kq_tier_${name} -O2 -fno-tree-vectorize ${ARGN})
  if(CMAKE_C_FLAGS MATCHES -fsanitize) # instrumenting the unrolled kernels takes many minutes
    target_compile_definitions(tier_${name} PRIVATE KQ_ROLLED)
  endif()
endfunction()

function(add_tier name)
  compile_tier(${ARGV})
  target_sources(keepquant PRIVATE $<TARGET_OBJECTS:tier_${name}>)
endfunction()

add_tier(scalar)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(x86 -mavx2 -mfma -mf16c -mprfchw -mtune=skylake)
  set(avx2 ${x86} -DKQ_LANE_HEADER="backend/cpu/lanes/avx2.h")
  set(avx512 ${x86} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni
             -DKQ_LANE_HEADER="backend/cpu/lanes/avx512.h")
  add_tier(avx2 ${avx2})
  add_tier(avx2_vnni ${avx2} -mavxvnni)
  add_tier(avx512 ${avx512})
  add_tier(avx512_vbmi ${avx512} -mavx512vbmi)
  add_tier(amx ${avx512} -mavx512vbmi -DKQ_AMX_HEADER="backend/cpu/lanes/amx.h")
  compile_tier(emulated_amx ${avx512} -mavx512vbmi -I${PROJECT_SOURCE_DIR}/tests
               -DKQ_AMX_HEADER="support/amx_emulator.h")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_tier(neon -march=armv8.2-a+dotprod -DKQ_LANE_HEADER="backend/cpu/lanes/neon.h")
  add_tier(i8mm -march=armv8.2-a+dotprod+i8mm -DKQ_LANE_HEADER="backend/cpu/lanes/neon.h")
endif()
