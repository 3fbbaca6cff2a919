// qdelta verify: the token loop, the chunked method and the reference on a case's inputs.
#include "qdelta/check/verify.hpp"

#include <cstdio>

#include "casefile/output.hpp"
#include "cli/compute.hpp"
#include "cli/verdicts.hpp"

namespace qdelta::cli {
namespace {

class Verify : public Command {
 public:
  void declare(Arguments& arguments) override {
    arguments.required("CASE", path_, "A .safetensors file with q, k, v and the gates");
    arguments.flag("--json", json_, "Print one JSON object");
    arguments.option("--chunk", job_.chunk, 0, 1 << 30, "Tokens per chunk; 0 to have it picked");
    job_.declare_hardware(arguments);
    arguments.case_options(overrides_);
  }

  int run() override {
    casefile::CaseFile file = load_case(path_, overrides_);
    file.incoming = {};
    const CheckOptions options{file.tolerance, job_.chunk, file.transposed_gram,
                               static_cast<int>(job_.threads), progress_on_stderr(path_)};
    detail::checker::require_verifiable(options);
    const auto by = [&](Method method) {
      job_.method = name_of(method);
      compute(job_, file);
      return std::move(file.results);
    };
    Results recurrent = by(Method::recurrent);
    Results chunked = by(Method::chunked);
    const Choices choices = choose_kernels(job_, file);
    Verification v =
        verify(std::move(file.problem), std::move(recurrent), std::move(chunked), options);
    detail::checker::require_chunks(v, choices.forward);
    const std::string text =
        json_ ? json_of(v, choices.executor) + "\n"
              : casefile::printable(path_) + ", on " + choices.executor + ": " + to_string(v);
    std::fputs(text.c_str(), stdout);
    return exit_code(v.verdict());
  }

 private:
  [[nodiscard]] std::string json_of(const Verification& v, const std::string& executor) const {
    return json_object({{"file", casefile::json_string(path_)},
                        {"ok", v ? "true" : "false"},
                        {"verdict", casefile::json_string(name_of(v.verdict()))},
                        {"executor", casefile::json_string(executor)},
                        {"recurrent", json_object(json_members(path_, v.recurrent))},
                        {"chunked", json_object(json_members(path_, v.chunked))},
                        {"apart", json_object({{"o", json_number(v.out_apart)},
                                               {"final_state", json_number(v.state_apart)}})}});
  }

  std::string path_;
  bool json_ = false;
  Job job_;
  casefile::Metadata overrides_;
};

const Register<Verify> kVerify("verify",
                               "Hold the token loop and the chunked method against the reference");

}  // namespace
}  // namespace qdelta::cli
