add_executable(example_matrix matrix.c)
target_link_libraries(example_matrix PRIVATE keepquant)
