# Each target is a quick test, property_NAME. With clang, `fuzzers` builds it for libFuzzer too, as fuzz_NAME.
set(mutations_gguf 2000)
set(mutations_checkpoint 500)
set(mutations_tokenizer 500)
set(mutations_template 3000)
set(mutations_request 5000)
set(mutations_reply 5000)

set(app ${PROJECT_SOURCE_DIR}/app)
set(src ${PROJECT_SOURCE_DIR}/src)
file(GLOB request_sources ${app}/serve/request.c ${app}/serve/parameters.c ${app}/serve/refusal.c
     ${app}/allocation.c ${app}/buffer.c ${app}/chat_template.c ${app}/input.c ${app}/options.c ${app}/progress.c
     ${app}/support.c)
include_directories(${app})
link_libraries(test_support)
add_library(fuzz_support OBJECT fuzz.c)
add_library(fuzz_mutate OBJECT mutate.c)

if(CMAKE_C_COMPILER_ID STREQUAL Clang)
  # The parsers again, with coverage. The linker takes these in place of the library's.
  file(GLOB parsers CONFIGURE_DEPENDS ${src}/gguf/*.c ${src}/model/*.c ${src}/program/*.c ${src}/text/*.c
       ${src}/chat/*.c ${src}/chat/jinja/*.c ${src}/convert/*.c)
  add_library(fuzz_parsers OBJECT EXCLUDE_FROM_ALL ${parsers})
  target_compile_options(fuzz_parsers PRIVATE -fsanitize=fuzzer-no-link)
  target_compile_definitions(fuzz_parsers PRIVATE FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION)
  add_custom_target(fuzzers)
endif()

foreach(name gguf checkpoint tokenizer template request reply)
  add_executable(property_${name} ${name}.c ${${name}_sources})
  target_link_libraries(property_${name} fuzz_support fuzz_mutate)
  add_test(NAME property_${name} COMMAND property_${name} ${mutations_${name}})
  if(TARGET fuzzers)
    add_executable(fuzz_${name} EXCLUDE_FROM_ALL ${name}.c ${${name}_sources})
    target_compile_options(fuzz_${name} PRIVATE -fsanitize=fuzzer-no-link)
    target_link_libraries(fuzz_${name} fuzz_support fuzz_parsers -fsanitize=fuzzer)
    add_dependencies(fuzzers fuzz_${name} property_${name} keepquant-synth)
  endif()
endforeach()
