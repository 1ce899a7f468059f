# A stand-in under the name of HIP's library, in a folder where only test_amd_cards looks.
add_library(mock_hip SHARED cards.c refusals.c)
target_include_directories(mock_hip PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/tests)
set_target_properties(mock_hip PROPERTIES OUTPUT_NAME amdhip64 SOVERSION 7 C_VISIBILITY_PRESET default
                                          LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
