# Each test_*.c is a cmocka program, linked with support/*.c. Each test_*.py runs under pytest.
pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

file(GLOB support CONFIGURE_DEPENDS support/*.c)
add_library(test_support STATIC ${support})
target_include_directories(test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(test_support PUBLIC TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data"
                                               BUILD_FOLDER="${PROJECT_BINARY_DIR}")
target_link_libraries(test_support PUBLIC keepquant_internals PkgConfig::CMOCKA)

file(GLOB programs CONFIGURE_DEPENDS test_*.c)
if(KEEPQUANT_GPU)
  add_subdirectory(fibers)
  add_subdirectory(hip)
  add_dependencies(test_support keepquant_fibers mock_hip)
  set(CMAKE_BUILD_RPATH ${PROJECT_BINARY_DIR}/tests)
else()
  list(FILTER programs EXCLUDE REGEX test_amd_cards)
endif()

foreach(source ${programs})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE test_support)
  add_test(NAME ${name} COMMAND ${name})
endforeach()
# The longest starts first, so that it does not end alone.
set_tests_properties(test_selftest PROPERTIES COST 1000)
target_link_options(test_out_of_memory PRIVATE -Wl,--wrap=mmap64,--wrap=munmap)
add_subdirectory(fuzz)
if(TARGET tier_emulated_amx)
  target_sources(test_amx PRIVATE $<TARGET_OBJECTS:tier_emulated_amx>)
endif()

set(KEEPQUANT_PYTHON python3 CACHE STRING "The Python that runs pytest")
file(GLOB scripts CONFIGURE_DEPENDS test_*.py)
foreach(script ${scripts})
  get_filename_component(name ${script} NAME_WE)
  add_test(NAME ${name} COMMAND ${KEEPQUANT_PYTHON} -m pytest -q -rs -p no:cacheprovider ${script})
  # pytest exits with 5 when a whole file is skipped for want of a package.
  set_tests_properties(${name} PROPERTIES ENVIRONMENT KEEPQUANT_BUILD=${PROJECT_BINARY_DIR} SKIP_RETURN_CODE 5)
endforeach()
