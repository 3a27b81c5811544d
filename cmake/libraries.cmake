# Finds the libraries without pkg-config, so that a folder of unpacked packages on
# CMAKE_PREFIX_PATH is enough.

# Defines the target lib::<name> if the header and the library are there.
function(find_dependency_library name header library)
  find_path(${name}_INCLUDE_DIR ${header})
  find_library(${name}_LIBRARY ${library})
  if(${name}_INCLUDE_DIR AND ${name}_LIBRARY)
    add_library(lib::${name} INTERFACE IMPORTED)
    target_include_directories(lib::${name} INTERFACE ${${name}_INCLUDE_DIR})
    target_link_libraries(lib::${name} INTERFACE ${${name}_LIBRARY})
  elseif(NOT "OPTIONAL" IN_LIST ARGN)
    message(FATAL_ERROR "${header} or lib${library} is missing. `make` prints the line that "
                        "installs it; `make core` builds without any library.")
  endif()
endfunction()

find_dependency_library(json-c json-c/json.h json-c)
find_dependency_library(pcre2 pcre2.h pcre2-8)
find_dependency_library(xxhash xxhash.h xxhash)
find_dependency_library(event event2/http.h event)
find_dependency_library(edit histedit.h edit OPTIONAL)
find_dependency_library(curl curl/curl.h curl OPTIONAL)
if(NOT APPLE)
  find_dependency_library(crypto openssl/evp.h crypto OPTIONAL)
endif()
if(RORQUAL_TESTS)
  find_dependency_library(cmocka cmocka.h cmocka)
endif()
