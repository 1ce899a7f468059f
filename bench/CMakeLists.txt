file(GLOB sources CONFIGURE_DEPENDS synth/*.c)
add_executable(keepquant-synth ${sources})
target_link_libraries(keepquant-synth PRIVATE keepquant_internals)

add_executable(keepquant-text-bench text.c)
target_link_libraries(keepquant-text-bench PRIVATE keepquant_internals)

add_executable(keepquant-bandwidth-bench bandwidth.c)
target_link_libraries(keepquant-bandwidth-bench PRIVATE keepquant_internals)
