cmake_minimum_required(VERSION 3.21)
project(c_consumer C)

find_package(qdelta 0.1 REQUIRED COMPONENTS c)
foreach(library c c_static)
  add_executable(with_${library} prefill_then_decode.c)
  target_link_libraries(with_${library} PRIVATE qdelta::${library})
endforeach()
