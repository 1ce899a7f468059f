# The host side always builds. The firmware is compiled and embedded if there is a clang that can link for RISC-V.
set(target_flags --target=riscv32 -mabi=ilp32 -mno-relax -ffreestanding -nostdlib)
# No compressed instructions: their encodings are Tensix's. No F either, except in floats.c, which says why.
set(integer_flags -march=rv32im_zba_zbb)
set(float_flags -march=rv32imf_zba_zbb)
set(link_flags -fuse-ld=lld -Wl,--oformat=binary,--gc-sections,-T,${CMAKE_CURRENT_SOURCE_DIR}/firmware/link.ld)

if(NOT DEFINED KEEPQUANT_TT_CLANG)
  set(found "")
  file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/probe.c "void start(void) {}\n")
  foreach(name clang clang-21 clang-20 clang-19 clang-18 clang-17 clang-16 clang-15 clang-14)
    execute_process(COMMAND ${name} ${target_flags} ${float_flags} ${link_flags} probe.c -o probe.bin
                    WORKING_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR} RESULT_VARIABLE failed OUTPUT_QUIET ERROR_QUIET)
    if(NOT failed)
      set(found ${name})
      break()
    endif()
  endforeach()
  set(KEEPQUANT_TT_CLANG "${found}" CACHE STRING "The clang that builds the Tenstorrent firmware; empty for none")
endif()

set(image "")
set(embedded "")
if(KEEPQUANT_TT_CLANG)
  file(GLOB firmware CONFIGURE_DEPENDS firmware/*.c)
  foreach(source ${firmware} ${PROJECT_SOURCE_DIR}/src/format/activation.c ${PROJECT_SOURCE_DIR}/src/format/codebooks.c)
    get_filename_component(name ${source} NAME_WE)
    set(object ${CMAKE_CURRENT_BINARY_DIR}/firmware-${name}.rv32)
    add_custom_command(
      OUTPUT ${object}
      COMMAND ${KEEPQUANT_TT_CLANG} ${target_flags} "$<IF:$<STREQUAL:${name},floats>,${float_flags},${integer_flags}>"
              -std=gnu11 -O2 -ffp-contract=off -fno-math-errno -fno-strict-aliasing -ffunction-sections -fdata-sections
              -Wall -Wextra -Wshadow -Wno-missing-field-initializers -Wframe-larger-than=768
              $<$<BOOL:${KEEPQUANT_WERROR}>:-Werror> -nostdlibinc -I${CMAKE_CURRENT_SOURCE_DIR}/firmware/libc
              -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src -I${PROJECT_BINARY_DIR}/generated
              -MD -MF ${object}.d -c ${source} -o ${object}
      DEPENDS ${source}
      DEPFILE ${object}.d
      COMMENT "Compiling Tenstorrent firmware ${name}"
      COMMAND_EXPAND_LISTS VERBATIM)
    list(APPEND objects ${object})
  endforeach()
  set(image ${CMAKE_CURRENT_BINARY_DIR}/firmware.bin)
  add_custom_command(OUTPUT ${image} COMMAND ${KEEPQUANT_TT_CLANG} ${target_flags} ${link_flags} ${objects} -o ${image}
                     DEPENDS ${objects} firmware/link.ld COMMENT "Linking the Tenstorrent firmware" VERBATIM)
  set(embedded "\".incbin \\\"${image}\\\"\\n\"")
else()
  message(STATUS "No clang with RISC-V and lld was found, so this build will not run on Tenstorrent cards")
endif()

configure_file(image.c.in image.c)
set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/image.c PROPERTIES OBJECT_DEPENDS "${image}")
file(GLOB sources CONFIGURE_DEPENDS *.c tensix/*.c)
add_library(keepquant_tt OBJECT ${sources} ${CMAKE_CURRENT_BINARY_DIR}/image.c ${image})
target_sources(keepquant PRIVATE $<TARGET_OBJECTS:keepquant_tt>)
target_compile_definitions(keepquant PRIVATE KQ_WITH_TT)
