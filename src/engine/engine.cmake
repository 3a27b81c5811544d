# The disk cache needs xxHash, which the core build does without.
if(RORQUAL_CORE_ONLY)
  set(disk_sources disk_absent.c)
else()
  set(disk_sources disk_file.c disk_folder.c disk_store.c)
endif()
set(cache_sources prefix_cache.c prefix_tree.c ${disk_sources})
list(TRANSFORM cache_sources PREPEND ${CMAKE_CURRENT_LIST_DIR}/cache/)
target_sources(rorqual_core PRIVATE ${cache_sources})
