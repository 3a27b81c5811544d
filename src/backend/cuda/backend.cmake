set(RORQUAL_CUDA AUTO CACHE STRING "Build the CUDA back end: AUTO, ON or OFF")
option(RORQUAL_CUDA_EMULATED "Build it against tools/cuda-emulator, which needs no GPU" OFF)
option(RORQUAL_CUDA_PORTABLE "Build it with the kernels that ROCm uses, to check them" OFF)

file(GLOB cuda_host CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.c)
file(GLOB cuda_kernels CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/kernels/*.cu)
macro(add_cuda_back_end)
  target_sources(rorqual_core PRIVATE ${cuda_host} ${cuda_kernels})
  target_compile_definitions(rorqual_core PUBLIC RORQUAL_HAVE_CUDA
    PRIVATE $<$<BOOL:${RORQUAL_CUDA_PORTABLE}>:RORQUAL_PORTABLE_KERNELS>)
endmacro()

if(RORQUAL_CUDA_EMULATED)
  add_cuda_back_end()
  include(${CMAKE_SOURCE_DIR}/tools/cuda-emulator/emulator.cmake)
  return()
endif()
if(NOT RORQUAL_CUDA OR APPLE)
  return()
endif()

find_program(RORQUAL_NVCC NAMES ${CMAKE_CUDA_COMPILER} nvcc HINTS ENV CUDA_HOME
  PATHS /usr/local/cuda /opt/cuda PATH_SUFFIXES bin NO_CACHE)
if(RORQUAL_NVCC)
  execute_process(COMMAND ${RORQUAL_NVCC} --version OUTPUT_VARIABLE nvcc_version)
  string(REGEX REPLACE ".*release ([0-9]+\\.[0-9]+).*" "\\1" nvcc_version "${nvcc_version}")
endif()
if(NOT RORQUAL_NVCC OR nvcc_version VERSION_LESS 12.6)
  if(NOT RORQUAL_CUDA STREQUAL AUTO)
    message(FATAL_ERROR "CUDA needs nvcc 12.6 or later: install the toolkit and put it on PATH")
  elseif(RORQUAL_NVCC)
    message(WARNING "Building without CUDA: ${RORQUAL_NVCC} is ${nvcc_version}, and 12.6 or later "
      "is needed. Install a newer toolkit and run make again.")
  endif()
  return()
endif()
set(CMAKE_CUDA_COMPILER ${RORQUAL_NVCC} CACHE FILEPATH "The CUDA compiler")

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

enable_language(CUDA)

add_cuda_back_end()
target_include_directories(rorqual_core SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
set_target_properties(rorqual_core PROPERTIES CUDA_STANDARD 17
  CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}")
if(RORQUAL_WERROR)
  target_compile_options(rorqual_core PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings>")
endif()
