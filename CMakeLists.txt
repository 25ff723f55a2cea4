# Checks of the CUDA kernel that need no GPU. Installing reelvec never runs this.
cmake_minimum_required(VERSION 3.24)
set(CMAKE_CUDA_ARCHITECTURES 80-real 90-real CACHE STRING "GPUs to compile for")
project(reelvec_kernels LANGUAGES CXX CUDA)
enable_testing()
find_package(Threads REQUIRED)
include_directories(kernels/reelvec_kernels)

add_library(instances OBJECT kernels/tests/instances.cu)
target_compile_features(instances PRIVATE cuda_std_17)
target_compile_options(instances PRIVATE
    -Werror=all-warnings -Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error)

function(add_cpu_check name)
    add_executable(${name} kernels/tests/check_on_cpu.cpp)
    target_compile_features(${name} PRIVATE cxx_std_20)
    target_compile_options(${name} PRIVATE
        -O1 -g -fno-strict-aliasing -Wall -Werror -Wno-unknown-pragmas ${ARGN})
    target_link_libraries(${name} PRIVATE Threads::Threads ${ARGN})
    # The sanitizers of GCC 12 cannot start under the address randomisation of newer kernels.
    add_test(NAME ${name} COMMAND setarch -R $<TARGET_FILE:${name}>)
    set_tests_properties(${name} PROPERTIES ENVIRONMENT TSAN_OPTIONS=halt_on_error=1 TIMEOUT 300)
endfunction()

add_cpu_check(against_float64)
add_cpu_check(memory_sanitized -fsanitize=address,undefined -fno-sanitize-recover=all)
add_cpu_check(thread_sanitized -fsanitize=thread)

# The same source less one barrier, to show that ThreadSanitizer would see a race.
set(source ${CMAKE_SOURCE_DIR}/kernels/reelvec_kernels/pool_score.cu)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})
file(READ ${source} text)
string(REPLACE "__syncthreads();  // the tile is written" "" text "${text}")
file(WRITE ${CMAKE_BINARY_DIR}/racy/pool_score.cu "${text}")
add_cpu_check(planted_race_is_seen -fsanitize=thread)
target_include_directories(planted_race_is_seen BEFORE PRIVATE ${CMAKE_BINARY_DIR}/racy)
set_tests_properties(planted_race_is_seen PROPERTIES PASS_REGULAR_EXPRESSION "data race")
