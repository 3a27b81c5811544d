set(RORQUAL_CUDA AUTO CACHE STRING "Build the CUDA back end: AUTO, ON or OFF")
if(NOT RORQUAL_CUDA OR APPLE)
  return()
endif()

find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME PATH_SUFFIXES bin PATHS /usr/local/cuda /opt/cuda)
if(NOT CMAKE_CUDA_COMPILER)
  if(NOT RORQUAL_CUDA STREQUAL AUTO)
    message(FATAL_ERROR "nvcc was not found: install the CUDA toolkit, 12.6 or later")
  endif()
  return()
endif()

# The kernels are compiled for this machine's cards. Without a card they are compiled for Hopper,
# and as portable code that the driver finishes for any other.
if(NOT CMAKE_CUDA_ARCHITECTURES)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE cards ERROR_QUIET)
  string(REGEX MATCHALL "([89]|[1-9][0-9])\\.[0-9]\n" cards "${cards}")
  list(TRANSFORM cards REPLACE "([0-9]+)\\.([0-9])\n" "\\1\\2-real")
  list(TRANSFORM cards REPLACE "^90-" "90a-")
  list(REMOVE_DUPLICATES cards)
  if(NOT cards)
    set(cards 80-virtual 90a-real)
  endif()
  set(CMAKE_CUDA_ARCHITECTURES "${cards}" CACHE STRING "GPUs to compile the kernels for" FORCE)
endif()

execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE nvcc_version)
string(REGEX MATCH "release ([0-9]+\\.[0-9]+)" nvcc_version "${nvcc_version}")
if(CMAKE_MATCH_1 VERSION_LESS 12.6)
  message(FATAL_ERROR "${CMAKE_CUDA_COMPILER} is CUDA ${CMAKE_MATCH_1}, and 12.6 or later is "
    "needed: install a newer toolkit, or build for the CPU with -DRORQUAL_CUDA=OFF")
endif()
enable_language(CUDA)

file(GLOB cuda_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.c
  ${CMAKE_CURRENT_LIST_DIR}/kernels/*.cu)
target_sources(rorqual_core PRIVATE ${cuda_sources})
target_compile_definitions(rorqual_core PUBLIC RORQUAL_HAVE_CUDA)
target_include_directories(rorqual_core SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
set_target_properties(rorqual_core PROPERTIES CUDA_STANDARD 17)
if(RORQUAL_WERROR)
  target_compile_options(rorqual_core PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings>")
endif()
