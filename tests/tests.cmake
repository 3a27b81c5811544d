# A test_NAME.c in the folders that mirror src/ is a cmocka program, and tests/fuzz/NAME.c a fuzz
# target (see tests/support/fuzz.h). Neither needs to be listed here. Programs go to <build>/tests.
set(RORQUAL_FUZZ_RUNS 2000 CACHE STRING "Mutated inputs for each fuzz target under CTest")
option(RORQUAL_LIBFUZZER "Link the fuzz targets with libFuzzer (needs clang)" OFF)

file(GLOB support_sources CONFIGURE_DEPENDS tests/support/*.c)
list(FILTER support_sources EXCLUDE REGEX "/fuzz_main\\.c$")
add_library(test_support STATIC ${support_sources} tests/scripted/script.c)
target_include_directories(test_support PUBLIC tests)
target_compile_definitions(test_support PUBLIC
  BUILD_DIR="${CMAKE_BINARY_DIR}" SOURCE_DIR="${CMAKE_SOURCE_DIR}")
target_link_libraries(test_support PUBLIC rorqual_cli lib::cmocka)

function(add_test_program name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE test_support)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/tests)
endfunction()

file(GLOB_RECURSE tests CONFIGURE_DEPENDS tests/test_*.c)
list(FILTER tests EXCLUDE REGEX "/tests/(support|backend/cuda|backend/metal)/") # see the emulators
foreach(source ${tests})
  get_filename_component(name ${source} NAME_WE)
  add_test_program(${name} ${source})
  add_dependencies(${name} rorqual)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 240 SKIP_RETURN_CODE 77)
endforeach()

add_executable(bench_masks tests/bench/masks.c)
target_link_libraries(bench_masks PRIVATE test_support)

add_executable(schema_suite tests/bench/schema_suite.c)
target_link_libraries(schema_suite PRIVATE test_support)

add_library(nccl_stand_in SHARED tests/runtime/parallel/nccl_stand_in.c)
set_target_properties(nccl_stand_in PROPERTIES OUTPUT_NAME nccl SOVERSION 2
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/tests)
add_dependencies(test_nccl nccl_stand_in)

add_library(fuzz_main STATIC tests/support/fuzz_main.c)
target_link_libraries(fuzz_main PUBLIC test_support)
file(GLOB fuzzers CONFIGURE_DEPENDS tests/fuzz/*.c)
foreach(source ${fuzzers})
  get_filename_component(name ${source} NAME_WE)
  string(REGEX REPLACE "^(fuzz_)?(.+)" "fuzz_\\2" name ${name})
  add_test_program(${name} ${source})
  if(RORQUAL_LIBFUZZER)
    target_link_options(${name} PRIVATE -fsanitize=fuzzer)
  else()
    target_link_libraries(${name} PRIVATE fuzz_main)
    add_test(NAME ${name} COMMAND ${name} --runs ${RORQUAL_FUZZ_RUNS})
    set_tests_properties(${name} PROPERTIES TIMEOUT 240 LABELS fuzz)
  endif()
endforeach()
