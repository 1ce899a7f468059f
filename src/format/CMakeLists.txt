include(${PROJECT_SOURCE_DIR}/cmake/fork_codebooks.cmake)

file(GLOB sources CONFIGURE_DEPENDS *.c quantize/*.c)
target_sources(keepquant PRIVATE ${sources})

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS list.h)
file(READ list.h text)
string(REGEX REPLACE ".*#pragma once" "" text "${text}") # the comment above it has an X(name) too
if(NOT KQ_WITH_FORK_CODEBOOKS)
  string(REGEX REPLACE "#define KQ_FORK_FORMATS[^\n]*" "" text "${text}")
endif()
string(REGEX MATCHALL " X\\([a-z0-9_]+\\)" formats "${text}")
list(TRANSFORM formats REPLACE " X\\((.*)\\)" "\\1")
set(keepquant_formats ${formats} CACHE INTERNAL "")

foreach(format ${formats})
  string(APPEND includes "#include \"format/types/${format}.h\"\n")
endforeach()
configure_file(codecs.h.in ${PROJECT_BINARY_DIR}/generated/format/codecs.h)
