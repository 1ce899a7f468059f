# The keepquant program. It sees the library only through keepquant.h.
pkg_check_modules(PROGRAM REQUIRED IMPORTED_TARGET libcurl jansson libcrypto libmicrohttpd libedit)
file(GLOB sources CONFIGURE_DEPENDS *.c hub/*.c serve/*.c)
add_executable(keepquant_program ${sources})
set_target_properties(keepquant_program PROPERTIES OUTPUT_NAME keepquant)
target_include_directories(keepquant_program PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(keepquant_program PRIVATE keepquant PkgConfig::PROGRAM Threads::Threads m)
