# Code objects for AMD GPUs: by default for those in this machine. They need clang and lld, and nothing of ROCm.
set(known_targets gfx1030 gfx1031 gfx1032 gfx1100 gfx1101 gfx1102 gfx1103 gfx1150 gfx1151 gfx1152 gfx1153
                  gfx1200 gfx1201)
string(REPLACE gfx 0x numbers "${known_targets}")
list(JOIN numbers , numbers)
set_source_files_properties(cards.c PROPERTIES COMPILE_DEFINITIONS KQ_ROCM_TARGETS=${numbers})

# Sets KEEPQUANT_AMD_CLANG to the newest clang, from version `least` on, that has its linker and AMD's back end.
function(find_amd_clang least)
  foreach(name clang-23 clang-22 clang-21 clang-20 amdclang clang-19 clang)
    find_program(KEEPQUANT_FOUND_${name} ${name} HINTS ENV ROCM_PATH /opt/rocm PATH_SUFFIXES bin llvm/bin)
    mark_as_advanced(KEEPQUANT_FOUND_${name})
    set(clang ${KEEPQUANT_FOUND_${name}})
    execute_process(COMMAND ${clang} --print-targets OUTPUT_VARIABLE back_ends ERROR_QUIET)
    execute_process(COMMAND ${clang} -dumpversion OUTPUT_VARIABLE version ERROR_QUIET)
    execute_process(COMMAND ${clang} -print-prog-name=lld OUTPUT_VARIABLE linker OUTPUT_STRIP_TRAILING_WHITESPACE)
    if(back_ends MATCHES amdgcn AND version VERSION_GREATER_EQUAL least AND EXISTS "${linker}")
      set(KEEPQUANT_AMD_CLANG ${clang} PARENT_SCOPE)
      return()
    endif()
  endforeach()
endfunction()

# The kernel's driver gives each GPU's version in decimal: 110501 is gfx1151.
set(default_targets "")
file(GLOB nodes /sys/class/kfd/kfd/topology/nodes/*/properties)
foreach(node ${nodes})
  execute_process(COMMAND cat ${node} OUTPUT_VARIABLE properties ERROR_QUIET)
  if(properties MATCHES "gfx_target_version (1[0-9])0([0-9])0([0-9])")
    set(target gfx${CMAKE_MATCH_1}${CMAKE_MATCH_2}${CMAKE_MATCH_3})
    if(target IN_LIST known_targets AND NOT target IN_LIST default_targets)
      list(APPEND default_targets ${target})
    endif()
  endif()
endforeach()

set(KEEPQUANT_ROCM_TARGETS "auto" CACHE STRING "AMD GPUs, such as gfx1100;gfx1151, or all, or auto for this machine's")
set(targets ${KEEPQUANT_ROCM_TARGETS})
if(targets STREQUAL "auto")
  set(targets ${default_targets})
elseif(targets STREQUAL "all")
  set(targets ${known_targets})
endif()
if(NOT targets)
  return()
endif()

# RDNA4 needs waits around scalar registers that clang inserts only from version 20 on. Version 19 lacks gfx1153.
set(least 19)
if(targets MATCHES "gfx12|gfx1153")
  set(least 20)
endif()
if(NOT KEEPQUANT_AMD_CLANG)
  find_amd_clang(${least})
endif()
if(NOT KEEPQUANT_AMD_CLANG)
  set(lack "${targets} needs clang ${least} or later, with its lld")
  if(NOT KEEPQUANT_ROCM_TARGETS STREQUAL "auto")
    message(FATAL_ERROR "${lack}")
  endif()
  message(WARNING "${lack}, so this build will not run on AMD GPUs")
  return()
endif()

set(inline_everything -mllvm -inline-threshold=1000000 -mllvm -inline-cold-callsite-threshold=1000000
                      -mllvm -inline-instr-cost=0 -mllvm -amdgpu-inline-max-bb=0)
set(modules ${portable_modules})
foreach(target ${targets})
  if(NOT target IN_LIST known_targets)
    message(FATAL_ERROR "${target} is not a supported AMD GPU. These are: ${known_targets}")
  endif()
  string(REPLACE gfx 0x number ${target})
  add_images(
    ${target} ${number} false ${KEEPQUANT_AMD_CLANG} -x hip -std=c++17 -O3 --offload-arch=${target} --offload-device-only
    --no-gpu-bundle-output -nogpuinc -nogpulib -ffreestanding -ffp-contract=off -fno-strict-aliasing
    -fno-slp-vectorize ${inline_everything} -mcode-object-version=5
    -Xclang -dependency-file -Xclang %IMAGE%.d -Xclang -MT -Xclang %IMAGE% $<$<BOOL:${KEEPQUANT_WERROR}>:-Werror>)
endforeach()
