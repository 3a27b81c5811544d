# Compiles the kernels as C++, and links the host code to the mock runtime.
if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64" OR APPLE)
  message(FATAL_ERROR "The CUDA emulator needs x86-64 Linux with AVX2")
endif()
enable_language(CXX)
set(emulator ${CMAKE_CURRENT_LIST_DIR})

target_sources(rorqual_core PRIVATE ${emulator}/memory.c ${emulator}/streams.c ${emulator}/threads.c)
target_include_directories(rorqual_core PUBLIC ${emulator}/include)
target_compile_definitions(rorqual_core PUBLIC RORQUAL_CUDA_EMULATED)
set_target_properties(rorqual_core PROPERTIES CXX_STANDARD 17)
# The sanitizers do not follow the fibers' stacks.
set_source_files_properties(${emulator}/threads.c PROPERTIES
  COMPILE_OPTIONS "-O2;-fno-sanitize=all;-fcf-protection=none")
set(kernel_options -include ${emulator}/include/cuda_language.cuh -O2 -mavx2 -mfma -mf16c -w
  -fpermissive -Wno-narrowing -ffp-contract=off -fno-strict-aliasing -fno-math-errno -fno-exceptions
  -fcf-protection=none -fPIE ${sanitize})
set_source_files_properties(${cuda_kernels} PROPERTIES LANGUAGE CXX
  COMPILE_OPTIONS "${kernel_options}")
