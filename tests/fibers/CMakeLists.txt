# libkeepquant_fibers: the GPU kernels' source, run on host fibers behind the CUDA driver's interface. Tests open it as
# the devices cuda:fibers0, which is like Hopper, and cuda:fibers1, which is like the smallest GPU.
include(${PROJECT_SOURCE_DIR}/src/backend/gpu/modules.cmake)
include_directories(${PROJECT_SOURCE_DIR}/src ${PROJECT_BINARY_DIR}/generated ${PROJECT_SOURCE_DIR}/tests)
add_compile_options(-fno-strict-aliasing -U_FORTIFY_SOURCE)

add_library(keepquant_fibers MODULE driver.c scheduler.c products.c)
set_target_properties(keepquant_fibers PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
target_link_libraries(keepquant_fibers PRIVATE m ${CMAKE_DL_LIBS})

foreach(module ${portable_modules} ${hopper_modules})
  read_module(${module})
  add_library(fibers_${name} OBJECT ${source})
  target_compile_definitions(fibers_${name} PRIVATE ${definitions} KQ_ROLLED KQ_PRIMITIVES="fibers/primitives.h"
                                                    KQ_HOPPER_PRIMITIVES="fibers/hopper.h")
  target_compile_options(fibers_${name} PRIVATE -O1 $<$<C_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  target_link_libraries(keepquant_fibers PRIVATE fibers_${name})
endforeach()
