// What a user reads when there is no GPU to run on. These tests need none themselves.
#include "cuda/backend.hpp"
#include "qdelta/cuda/arch/memory.hpp"
#include "support/test.hpp"

namespace qdelta::test {
namespace {

TEST_CASE("a GPU that is not there is named") {
  CHECK_THAT(runtime::cuda_obstacle(99), contains("CUDA: cannot find GPU 99: "));
  CHECK_THROWS_AS(runtime::CudaExecutor(nullptr, 99), CudaError);
  CHECK_THROWS_AS(runtime::StagedCuda({.ordinal = 99}), CudaError);
}

TEST_CASE("a GPU that is too old is refused") {
  CHECK_THROWS_WITH(
      detail::gpu::require_supported({.capability = 75}),
      "CUDA: cannot use GPU 0: it has compute capability 7.5, and qdelta needs 8.0 or later");
  CHECK_NOTHROW(detail::gpu::require_supported({.capability = 80}));
}

TEST_CASE("a failure of CUDA says what was being done") {
  CHECK_THROWS_WITH(detail::gpu::allocate(Index{1} << 50),
                    contains("CUDA: cannot allocate 1125899906842624 bytes: "));
}

}  // namespace
}  // namespace qdelta::test
