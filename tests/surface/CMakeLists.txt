# The public C++ interface. CUDA's is pinned in tests/cuda/surface.cu, the C one in tests/c, the
# program's in tests/cli/surface.cpp, and Python's in python/tests/surface.txt.
qdelta_add_test(surface SOURCES analysis.cpp checker.cpp core.cpp rules.cpp)
target_compile_options(test_surface PRIVATE -O0)
# As one unit, so that Eigen is read once.
set_target_properties(test_surface PROPERTIES UNITY_BUILD ON)
