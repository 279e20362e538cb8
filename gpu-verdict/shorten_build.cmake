# The bindings always build llama.cpp's helper libraries, which the sidecar does not call. They take
# as long to compile as all the rest, so they are emptied.
function(empty_unused_libraries)
  file(WRITE "${CMAKE_BINARY_DIR}/empty.cpp" "")
  foreach(library llama-common cpp-httplib)
    if(TARGET ${library})
      set_target_properties(${library} PROPERTIES SOURCES "${CMAKE_BINARY_DIR}/empty.cpp")
    endif()
  endforeach()
endfunction()

# The arithmetic is in ggml, which stays optimised. The rest compiles sooner if it is not.
function(hurry_debug_build)
  if("$ENV{OPT_LEVEL}" STREQUAL "0")
    target_compile_options(llama PRIVATE -Og)
  endif()
endfunction()

if(PROJECT_NAME STREQUAL "llama.cpp" AND CMAKE_VERSION VERSION_GREATER_EQUAL 3.19)
  cmake_language(DEFER CALL empty_unused_libraries)
  cmake_language(DEFER CALL hurry_debug_build)
  if(DEFINED ENV{STREAMGUARD_GPU_KIT})
    include("${CMAKE_CURRENT_LIST_DIR}/../tests/kit/fewer_kernels.cmake")
  endif()
endif()

# Distributions' builders set this, and ggml would then build for a CPU with no SIMD at all.
unset(ENV{SOURCE_DATE_EPOCH})
