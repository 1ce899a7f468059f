# libkeepquant. A folder with its own CMakeLists.txt adds its sources to the target; the others are taken whole.
pkg_check_modules(KQ_TEXT REQUIRED IMPORTED_TARGET GLOBAL libpcre2-8 libutf8proc jansson)
include_directories(${CMAKE_CURRENT_SOURCE_DIR} ${PROJECT_BINARY_DIR}/generated)

# Once installed, the archive names these as plain flags, so that the shared library's users need none of their packages.
set(KQ_LINK_FLAGS ${KQ_TEXT_LDFLAGS} -pthread -lm -ldl CACHE INTERNAL "")
add_library(keepquant STATIC)
target_include_directories(keepquant PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(keepquant PRIVATE $<BUILD_INTERFACE:PkgConfig::KQ_TEXT> ${KQ_LINK_FLAGS})

# The same objects again. Before 1.0, a minor version may change the ABI.
add_library(keepquant_shared SHARED $<TARGET_OBJECTS:keepquant>)
target_include_directories(keepquant_shared PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(keepquant_shared PRIVATE keepquant)
set_target_properties(keepquant_shared PROPERTIES OUTPUT_NAME keepquant VERSION ${PROJECT_VERSION}
                                                  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

set_target_properties(keepquant PROPERTIES EXPORT_NAME static)
set_target_properties(keepquant_shared PROPERTIES EXPORT_NAME shared)
add_library(keepquant::static ALIAS keepquant)
add_library(keepquant::shared ALIAS keepquant_shared)

# For tests and benchmark tools, which may see the library's insides.
add_library(keepquant_internals INTERFACE)
target_include_directories(keepquant_internals INTERFACE ${CMAKE_CURRENT_SOURCE_DIR} ${PROJECT_BINARY_DIR}/generated)
target_link_libraries(keepquant_internals INTERFACE keepquant PkgConfig::KQ_TEXT Threads::Threads m)

foreach(folder base gguf format program backend backend/ref backend/cpu backend/gpu backend/tt model text chat chat/jinja convert engine selftest)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${folder}/CMakeLists.txt)
    add_subdirectory(${folder})
  else()
    file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.c)
    target_sources(keepquant PRIVATE ${sources})
  endif()
endforeach()
