# A project of your own: copy this folder. It takes an installed keepquant, or with KEEPQUANT_URL builds one from git.
cmake_minimum_required(VERSION 3.20)
project(generate LANGUAGES C)

set(KEEPQUANT_URL "" CACHE STRING "keepquant's git URL")
set(KEEPQUANT_REVISION main CACHE STRING "A branch, tag or commit there")
if(KEEPQUANT_URL)
  include(FetchContent)
  FetchContent_Declare(keepquant GIT_REPOSITORY ${KEEPQUANT_URL} GIT_TAG ${KEEPQUANT_REVISION})
  FetchContent_MakeAvailable(keepquant)
else()
  find_package(keepquant 0.1 REQUIRED)
endif()

foreach(kind static shared)
  add_executable(generate_${kind} generate.c)
  target_link_libraries(generate_${kind} PRIVATE keepquant::${kind})
endforeach()
