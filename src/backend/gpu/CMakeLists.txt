# The host side always builds. The kernels are compiled and embedded for each vendor whose compiler is there.
option(KEEPQUANT_GPU "Build the GPU back end" ON)
if(NOT KEEPQUANT_GPU)
  return()
endif()
include(modules.cmake)
find_program(KEEPQUANT_NVCC nvcc HINTS ENV CUDA_PATH /usr/local/cuda PATH_SUFFIXES bin)

# Machine code for the GPUs in this machine. Without any: Hopper's, and PTX that the driver compiles for all others.
set(default_targets 90 75-ptx)
execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader OUTPUT_VARIABLE found RESULT_VARIABLE failed
                ERROR_QUIET)
string(REPLACE "." "" found "${found}")
string(REGEX MATCHALL "7[5-9]|[89][0-9]|1[0-9][0-9]" found "${found}")
if(found AND NOT failed)
  list(REMOVE_DUPLICATES found)
  set(default_targets ${found})
endif()
set(KEEPQUANT_CUDA_TARGETS "${default_targets}" CACHE STRING "Compute capabilities, such as 86;90;80-ptx")
if(NOT KEEPQUANT_NVCC)
  message(STATUS "nvcc was not found, so this build will not run on NVIDIA GPUs")
  set(KEEPQUANT_CUDA_TARGETS "")
endif()

# Compiles each of `modules` with the command that follows the named arguments, and embeds the results. The command
# writes the headers that it read to %IMAGE%.d.
function(add_images target number portable)
  foreach(module ${modules})
    read_module(${module})
    list(TRANSFORM definitions PREPEND -D)
    set(image ${CMAKE_CURRENT_BINARY_DIR}/${name}.${target})
    string(REPLACE %IMAGE% ${image} command "${ARGN}")
    add_custom_command(
      OUTPUT ${image}
      COMMAND ${command} ${definitions} -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src
              -I${PROJECT_BINARY_DIR}/generated -o ${image} ${source}
      DEPENDS ${source}
      DEPFILE ${image}.d
      COMMENT "Compiling GPU module ${name} for ${target}"
      COMMAND_EXPAND_LISTS)
    string(MAKE_C_IDENTIFIER kq_image_${name}_${target} symbol)
    list(APPEND images ${image})
    string(APPEND embedded "EMBED(${symbol}, \"${image}\");\n")
    string(APPEND rows "    {\"${name}\", ${number}, ${portable}, ${symbol}},\n")
  endforeach()
  foreach(result images embedded rows)
    set(${result} "${${result}}" PARENT_SCOPE)
  endforeach()
endfunction()

foreach(target ${KEEPQUANT_CUDA_TARGETS})
  string(REGEX MATCH "^[0-9]+" number ${target})
  set(modules ${portable_modules})
  set(portable false)
  if(target MATCHES "-ptx$")
    set(portable true)
    set(output -ptx -arch=compute_${number})
  elseif(number EQUAL 90)
    list(APPEND modules ${hopper_modules})
    set(output -cubin -gencode=arch=compute_90a,code=sm_90a)
  else()
    set(output -cubin -arch=sm_${number})
  endif()
  add_images(${target} ${number} ${portable} ${KEEPQUANT_NVCC} -x cu -std=c++20 -O3 -fmad=false ${output}
             -MD -MF %IMAGE%.d $<$<BOOL:${KEEPQUANT_WERROR}>:-Werror=all-warnings>)
endforeach()

include(rocm.cmake)

configure_file(images.c.in images.c)
set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/images.c PROPERTIES OBJECT_DEPENDS "${images}")
file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(keepquant_gpu OBJECT ${sources} ${CMAKE_CURRENT_BINARY_DIR}/images.c ${images})
target_sources(keepquant PRIVATE $<TARGET_OBJECTS:keepquant_gpu>)
target_compile_definitions(keepquant PRIVATE KQ_WITH_GPU)
