# A custom-operator library needs ONNX Runtime's headers, and links to none of it.
find_path(QDELTA_ONNXRUNTIME_INCLUDE_DIR onnxruntime_cxx_api.h
  PATH_SUFFIXES onnxruntime onnxruntime/core/session
  DOC "The folder that holds onnxruntime_cxx_api.h")
if(NOT TARGET qdelta::c_static OR NOT QDELTA_ONNXRUNTIME_INCLUDE_DIR)
  message(STATUS "qdelta: no ONNX Runtime operator, which needs its headers and the C library")
  return()
endif()

add_library(qdelta_onnxruntime MODULE linear_attention.cpp)
target_include_directories(qdelta_onnxruntime SYSTEM PRIVATE ${QDELTA_ONNXRUNTIME_INCLUDE_DIR})
target_link_libraries(qdelta_onnxruntime PRIVATE qdelta::c_static)
set_target_properties(qdelta_onnxruntime PROPERTIES
  CXX_VISIBILITY_PRESET hidden LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/examples)
if(NOT APPLE)
  # ONNX Runtime unloads the library with its session, while threads still hold its executors.
  target_link_options(qdelta_onnxruntime PRIVATE LINKER:-z,nodelete)
endif()
qdelta_set_warnings(qdelta_onnxruntime)

qdelta_add_python_test(example_onnxruntime in_a_session.py $<TARGET_FILE:qdelta_onnxruntime>)
