file(GLOB cpu_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.c)
target_sources(rorqual_core PRIVATE ${cpu_sources})
# A sum must round alike in every variant of a loop, so the compiler may not choose where to fuse.
set_source_files_properties(${cpu_sources} PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
