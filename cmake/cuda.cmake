# Finds the CUDA toolkit, and picks the GPUs to compile for.

# 90a has Hopper's own instructions. Every other GPU from 8.0 on runs the portable path: as machine
# code on 8.x, and from PTX on later ones.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80 90a-real CACHE STRING "The GPUs to compile for")
endif()

include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  unset(CMAKE_CUDA_COMPILER CACHE)
  message(FATAL_ERROR "QDELTA_CUDA is ON, but there is no nvcc. Put it on PATH, or set CUDACXX.")
endif()
enable_language(CUDA)
find_package(CUDAToolkit 12.5 REQUIRED)

# CMake before 3.25.2 does not know nvcc's flag for C++20.
if(CMAKE_VERSION VERSION_LESS 3.25.2)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  list(APPEND CMAKE_CUDA_COMPILE_FEATURES cuda_std_20)
  list(APPEND CMAKE_CUDA20_COMPILE_FEATURES cuda_std_20)
endif()
set(CMAKE_CUDA_STANDARD 20)
