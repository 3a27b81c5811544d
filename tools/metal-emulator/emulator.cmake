# Builds the mock, compiles the embedded kernels for it, and points the host at it.
find_program(CLANG_19 clang-19)
find_program(PYTHON python3)
if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64" OR APPLE OR NOT CLANG_19 OR NOT PYTHON)
  message(FATAL_ERROR "The Metal emulator needs x86-64 Linux with AVX2, and this:\n"
    "  sudo apt-get install clang-19 libclang-rt-19-dev python3")
endif()
set(emulator ${CMAKE_CURRENT_LIST_DIR})

add_library(metal_mock SHARED ${emulator}/mock_runtime.c ${emulator}/mock_device.c
  ${emulator}/mock_commands.c ${emulator}/threads.c)
target_include_directories(metal_mock PUBLIC ${emulator} ${CMAKE_SOURCE_DIR}/src)
target_compile_definitions(metal_mock PRIVATE MOCK_KERNEL_FOLDER="${metal_generated}")
# The sanitizers do not follow the fibers' stacks.
set_source_files_properties(${emulator}/threads.c PROPERTIES
  COMPILE_OPTIONS "-O2;-fno-sanitize=all;-fcf-protection=none")
set_source_files_properties(${metal_folder}/objc.c PROPERTIES
  COMPILE_DEFINITIONS RORQUAL_METAL_MOCK="${CMAKE_BINARY_DIR}/libmetal_mock.so")

if(RORQUAL_SANITIZE) # then the C compiler must be clang-19 too, for the sanitizers' runtime
  set(kernel_flags --sanitize)
endif()
set(kernel_objects)
set(kernel_checks)
foreach(library ${metal_libraries})
  get_filename_component(family ${library} NAME_WE)
  set(stem ${metal_generated}/${family})
  set(inputs ${library} ${emulator}/mslc.py ${emulator}/include/metal_stdlib)
  add_custom_command(OUTPUT ${stem}.so
    COMMAND ${PYTHON} ${emulator}/mslc.py ${library} -o ${stem}.so ${kernel_flags}
    DEPENDS ${inputs} COMMENT "Compiling ${family}.metal for the emulator")
  add_custom_command(OUTPUT ${stem}.checked
    COMMAND ${PYTHON} ${emulator}/mslc.py ${library}
    COMMAND ${CMAKE_COMMAND} -E touch ${stem}.checked
    DEPENDS ${inputs} COMMENT "Checking ${family}.metal")
  list(APPEND kernel_objects ${stem}.so)
  list(APPEND kernel_checks ${stem}.checked)
endforeach()
add_custom_target(metal_kernels DEPENDS ${kernel_objects})
add_custom_target(metal_check DEPENDS ${kernel_checks})
add_dependencies(metal_kernels metal_source)
add_dependencies(metal_check metal_source)
add_dependencies(rorqual_core metal_mock metal_kernels)
