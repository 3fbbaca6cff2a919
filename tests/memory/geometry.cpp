// The geometry of edits.
#include <vector>

#include "memory/helpers.hpp"

namespace qdelta::test {
namespace {

TEST_CASE("an edit splits along another") {
  const auto [parallel, orthogonal] = memory::split(Matrix{{3, 1}, {0, 2}}, Matrix{{1, 1}, {0, 0}});
  CHECK(error_of(parallel, Matrix{{2, 2}, {0, 0}}) < 1e-15);
  CHECK(error_of(orthogonal, Matrix{{1, -1}, {0, 2}}) < 1e-15);
  CHECK_THROWS_WITH(memory::split(parallel, Matrix::Zero(2, 2)), contains("a direction"));
  CHECK_THROWS_WITH(memory::split(parallel, Matrix::Ones(2, 3)), contains("[2, 2]"));
}

TEST_CASE("a random control has the edit's norm, and little of its direction") {
  std::mt19937_64 engine(seed());
  const Matrix edit = Matrix::Constant(40, 50, 3);
  const Matrix control = memory::random_control(edit, engine);
  CHECK(std::abs(control.norm() / edit.norm() - 1) < 1e-14);
  CHECK(memory::split(control, edit).parallel.norm() < 0.2 * edit.norm());
  CHECK(control != memory::random_control(edit, engine));
}

TEST_CASE("projections keep the strongest directions") {
  const Matrix edit{{0, 3, 0}, {1, 0, 0}};
  CHECK(memory::low_rank(edit, 0).isZero(0));
  CHECK(error_of(memory::low_rank(edit, 1), Matrix{{0, 3, 0}, {0, 0, 0}}) < 1e-14);
  CHECK(error_of(memory::low_rank(edit, 3), edit) < 1e-14);
  CHECK_THROWS_WITH(memory::low_rank(edit, 4), "rank: expected 0 to 3, got 4");

  const std::vector<Matrix> edits{edit, 2 * edit};
  const auto inside = [&](memory::Side side) {
    return memory::Subspace(edits, 1, side).split(Matrix::Ones(2, 3)).parallel;
  };
  CHECK(error_of(inside(memory::Side::values), Matrix{{0, 1, 0}, {0, 1, 0}}) < 1e-14);
  CHECK(error_of(inside(memory::Side::keys), Matrix{{1, 1, 1}, {0, 0, 0}}) < 1e-14);
  CHECK(error_of(inside(memory::Side::whole), 0.4 * edit) < 1e-14);
  CHECK(memory::Subspace(edits, 3).basis().cols() == 2);
  CHECK(memory::Subspace(edits, 2, memory::Side::whole).basis().cols() == 1);
}

}  // namespace
}  // namespace qdelta::test
