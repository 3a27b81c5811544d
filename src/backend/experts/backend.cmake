# The expert cache's sources are part of the core. Its benchmark is built on request.
add_executable(bench_streaming EXCLUDE_FROM_ALL tests/bench/streaming.c)
target_link_libraries(bench_streaming PRIVATE rorqual_core)
