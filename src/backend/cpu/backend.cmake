include(CheckCCompilerFlag)

# A sum must round alike in every variant of a loop, so the compiler may not choose where to fuse.
file(GLOB cpu_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.c)
target_sources(rorqual_core PRIVATE ${cpu_sources})
set_source_files_properties(${cpu_sources} PROPERTIES COMPILE_OPTIONS -ffp-contract=off)

# Checks for undefined behaviour would keep the oracle's loops from being vectorised. .ci/metal has them.
if(RORQUAL_SANITIZE)
  set_property(SOURCE ${CMAKE_CURRENT_LIST_DIR}/exact.c ${CMAKE_CURRENT_LIST_DIR}/floats.c
    APPEND PROPERTY COMPILE_OPTIONS -O3 -fno-sanitize=undefined)
endif()

# One build of the fast kernels, as `name`_kernels; dispatch.c chooses among them at run time. It
# takes fast/expand.c from the build `expander`, whose slices must be as long.
function(add_cpu_kernels name expander)
  add_library(cpu_${name} OBJECT ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/fast/kernels.c)
  if(name STREQUAL expander)
    target_sources(cpu_${name} PRIVATE ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/fast/expand.c)
  endif()
  target_include_directories(cpu_${name} PRIVATE src)
  target_compile_definitions(cpu_${name} PRIVATE KERNELS=${name}_kernels EXPAND=${expander}_expand)
  # The sets share their source, and test_cpu_kernels runs each. With sanitizers in the one that all
  # other tests use too, those take ten times as long.
  if(RORQUAL_SANITIZE AND name STREQUAL baseline)
    target_compile_definitions(cpu_${name} PRIVATE RORQUAL_SANITIZED)
  elseif(RORQUAL_SANITIZE)
    target_compile_options(cpu_${name} PRIVATE -fno-sanitize=all)
  endif()
  # On Arm, GCC would move a tile's loads so far ahead that its sums no longer fit the registers.
  if(CMAKE_C_COMPILER_ID STREQUAL GNU AND CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
    target_compile_options(cpu_${name} PRIVATE -fno-schedule-insns)
  endif()
  target_compile_options(cpu_${name} PRIVATE -ffp-contract=off ${ARGN})
  target_sources(rorqual_core PRIVATE $<TARGET_OBJECTS:cpu_${name}>)
endfunction()

add_cpu_kernels(baseline baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx2 -mavx2 -mfma -mf16c)
  add_cpu_kernels(avx2 avx2 ${avx2})
  add_cpu_kernels(avx512_vnni avx2 ${avx2} -mavx512vnni -mavx512vl -mavx512bw -mavx512dq
    -mavx512vbmi -mgfni)
  check_c_compiler_flag(-mavxvnni RORQUAL_HAVE_AVX_VNNI)
  if(RORQUAL_HAVE_AVX_VNNI)
    add_cpu_kernels(avx_vnni avx2 ${avx2} -mavxvnni)
    set_source_files_properties(${CMAKE_CURRENT_LIST_DIR}/dispatch.c
      PROPERTIES COMPILE_DEFINITIONS RORQUAL_HAVE_AVX_VNNI)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64" AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  add_cpu_kernels(dotprod baseline -march=armv8.2-a+dotprod)
  check_c_compiler_flag(-march=armv8.2-a+dotprod+i8mm RORQUAL_HAVE_I8MM)
  if(RORQUAL_HAVE_I8MM)
    add_cpu_kernels(i8mm baseline -march=armv8.2-a+dotprod+i8mm)
    set_source_files_properties(${CMAKE_CURRENT_LIST_DIR}/dispatch.c
      PROPERTIES COMPILE_DEFINITIONS RORQUAL_HAVE_I8MM)
  endif()
endif()
