add_executable(example_matrix matrix.c)
target_link_libraries(example_matrix PRIVATE keepquant)

add_executable(example_generate project/generate.c)
target_link_libraries(example_generate PRIVATE keepquant)
