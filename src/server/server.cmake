file(GLOB server_sources CONFIGURE_DEPENDS src/server/*.c)
add_library(rorqual_server STATIC ${server_sources} src/server/scripted/script.c)
target_link_libraries(rorqual_server PUBLIC rorqual_chat lib::event)
target_link_libraries(rorqual_cli PUBLIC rorqual_server)

add_executable(rorqual-scripted src/server/scripted/main.c)
target_link_libraries(rorqual-scripted PRIVATE rorqual_cli)

if(RORQUAL_TESTS)
  add_executable(bench_masks tests/bench/masks.c)
  target_include_directories(bench_masks PRIVATE tests)
  target_link_libraries(bench_masks PRIVATE rorqual_chat)
endif()
