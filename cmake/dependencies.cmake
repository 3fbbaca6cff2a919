# qdelta_require(NAME...) defines the target qdelta::NAME for each library that we use.
include(${CMAKE_CURRENT_LIST_DIR}/headers.cmake)

function(qdelta_require)
  foreach(name IN LISTS ARGN)
    qdelta_find_headers(${name})
    if(NOT TARGET qdelta::${name})
      message(FATAL_ERROR "qdelta needs ${name}")
    endif()
  endforeach()
endfunction()
