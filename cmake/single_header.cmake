# usage: cmake -DOUTPUT=qdelta.hpp -P single_header.cmake
#
# Writes qdelta/qdelta.hpp as one file. Each of our headers takes the place of its first #include,
# so one that is included under an #if must be needed nowhere else.
cmake_minimum_required(VERSION 3.21)

if(NOT OUTPUT)
  message(FATAL_ERROR "Name the file to write with -DOUTPUT=, before -P")
endif()
cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH root)

function(append_header header)
  get_property(seen GLOBAL PROPERTY seen_${header})
  if(seen)
    return()
  endif()
  set_property(GLOBAL PROPERTY seen_${header} TRUE)

  file(READ ${root}/include/${header} text)
  string(REPLACE "#pragma once\n" "" text "\n// ${header}\n${text}")
  while(text MATCHES "#include \"(qdelta/[^\"]+)\"[^\n]*\n(.*)")
    set(included "${CMAKE_MATCH_1}")
    set(after "${CMAKE_MATCH_2}")
    string(FIND "${text}" "#include \"${included}\"" position)
    string(SUBSTRING "${text}" 0 ${position} before)
    file(APPEND ${OUTPUT} "${before}")
    append_header(${included})
    set(text "${after}")
  endwhile()
  file(APPEND ${OUTPUT} "${text}")
endfunction()

file(READ ${root}/LICENSE license)
file(WRITE ${OUTPUT} "/* qdelta in one file, generated from its headers.\n\n${license}*/\n#pragma once\n")
append_header(qdelta/qdelta.hpp)
