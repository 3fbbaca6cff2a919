// Case files that a released version wrote, from random inputs. They have to open for ever, and
// mean what they meant: add files to stored/, and change none.
#include "casefile/casefile.hpp"
#include "cli/program.hpp"
#include "support/test.hpp"

namespace qdelta::test {
namespace {

std::string stored(const std::string& name) {
  return QDELTA_STORED_CASES "/" + name + ".safetensors";
}

TEST_CASE("every tensor of a stored case is still read, and its results are still right") {
  const std::pair<const char*, std::string> judged[] = {
      {"0.1-conventions",
       "o final_state grad_q grad_k grad_v grad_g grad_beta grad_lambda grad_initial_state"},
      {"0.1-given-x",
       "o final_state grad_q grad_k grad_v grad_g grad_beta grad_x grad_initial_state"},
      {"0.1-variant", "o final_state"}};
  for (const auto& file : judged) {
    const Outcome outcome = run_program({"check", stored(file.first)});
    INFO(outcome.out << outcome.err);
    CHECK(outcome.code == 0);
    CHECK(outcome.err.empty());  // a tensor or an option that is not known gets a note
    std::istringstream tensors(file.second);
    for (std::string name; tensors >> name;) CHECK_THAT(outcome.out, contains("\n  " + name + " "));
  }
}

TEST_CASE("the options and types of a stored case are still read") {
  const casefile::CaseFile file = casefile::load(stored("0.1-conventions"));
  const Case& c = file.problem;
  CHECK((c.rule == Rule::qdelta && c.scale == 0.7 && c.l2norm && file.tolerance == 1e-9));
  CHECK((c.head_map == HeadMap::tiled && c.state_layout == StateLayout::vk));
  CHECK((c.q.dtype() == DType::f16 && c.k.dtype() == DType::bf16 && c.v.dtype() == DType::f32));
  CHECK((c.lambda.dtype() == DType::f64 && c.cu_seqlens.dtype() == DType::i64));

  const casefile::CaseFile variant = casefile::load(stored("0.1-variant"));
  CHECK((variant.transposed_gram && variant.variant_chunk == 3));
  CHECK(variant.problem.cu_seqlens.dtype() == DType::i32);
}

}  // namespace
}  // namespace qdelta::test
