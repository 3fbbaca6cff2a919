# Finds a header-only library by its headers, because the libraries' own packages are of little use:
# Debian's xsimd target does not link, and a version request for Eigen 3.4 rejects Eigen 5.
#
# qdelta_find_headers(NAME [folders to try first]) defines qdelta::NAME if it succeeds.
function(qdelta_find_headers name)
  # The header to look for, and the target of a project that already has the library.
  set(eigen Eigen/Core Eigen3::Eigen)
  set(xsimd xsimd/xsimd.hpp xsimd)
  set(json nlohmann/json.hpp nlohmann_json::nlohmann_json)
  set(cli11 CLI/CLI.hpp CLI11::CLI11)
  set(dlpack dlpack/dlpack.h dlpack::dlpack)
  list(GET ${name} 0 header)
  list(GET ${name} 1 their_target)
  if(TARGET qdelta::${name})
    return()
  endif()

  if(TARGET ${their_target})
    set(folders $<TARGET_PROPERTY:${their_target},INTERFACE_INCLUDE_DIRECTORIES>)
  else()
    string(TOUPPER QDELTA_${name}_INCLUDE_DIR variable)
    if(${variable} AND NOT EXISTS ${${variable}}/${header})
      unset(${variable} CACHE)
    endif()
    find_path(${variable} ${header} HINTS ${ARGN} PATH_SUFFIXES eigen3
      DOC "The folder that holds ${header}" CMAKE_FIND_ROOT_PATH_BOTH)
    if(NOT ${variable})
      return()
    endif()
    set(folders ${${variable}})
  endif()
  add_library(qdelta::${name} INTERFACE IMPORTED GLOBAL)
  target_include_directories(qdelta::${name} INTERFACE ${folders})
endfunction()
