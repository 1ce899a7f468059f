file(GLOB sources CONFIGURE_DEPENDS *.c)
target_sources(keepquant PRIVATE ${sources})

# These let the compiler vectorize the sampler's passes. They change no result.
set(vectorize -O2 -fopenmp-simd -fno-trapping-math $<$<C_COMPILER_ID:Clang>:-Wno-pass-failed>)
if(CMAKE_C_FLAGS MATCHES -fsanitize) # a clone is chosen before a sanitizer's runtime starts
  list(APPEND vectorize -DKQ_NO_CLONES)
endif()
set_source_files_properties(candidates.c TARGET_DIRECTORY keepquant PROPERTIES COMPILE_OPTIONS "${vectorize}")
