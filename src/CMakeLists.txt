# libkeepquant. A folder with its own CMakeLists.txt adds its sources to the target; the others are taken whole.
pkg_check_modules(TEXT REQUIRED IMPORTED_TARGET GLOBAL libpcre2-8 libutf8proc jansson)
include_directories(${CMAKE_CURRENT_SOURCE_DIR} ${PROJECT_BINARY_DIR}/generated)

add_library(keepquant STATIC)
target_include_directories(keepquant PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(keepquant PRIVATE PkgConfig::TEXT Threads::Threads m ${CMAKE_DL_LIBS})

# For tests and benchmark tools, which may see the library's insides.
add_library(keepquant_internals INTERFACE)
target_include_directories(keepquant_internals INTERFACE ${CMAKE_CURRENT_SOURCE_DIR} ${PROJECT_BINARY_DIR}/generated)
target_link_libraries(keepquant_internals INTERFACE keepquant PkgConfig::TEXT Threads::Threads m)

foreach(folder base gguf format program backend backend/ref backend/cpu backend/gpu backend/tt model text chat chat/jinja convert engine selftest)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${folder}/CMakeLists.txt)
    add_subdirectory(${folder})
  else()
    file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.c)
    target_sources(keepquant PRIVATE ${sources})
  endif()
endforeach()
