// qdelta demo: the four rules, token by token and chunked, against the reference.
#include <algorithm>
#include <cstdio>

#include "cli/compute.hpp"
#include "qdelta/check/distance.hpp"
#include "qdelta/check/generate.hpp"

namespace qdelta::cli {
namespace {

class Demo : public Command {
 public:
  void declare(Arguments& arguments) override { job_.declare_hardware(arguments); }

  int run() override {
    double worst = 0;
    for (const Rule rule : {Rule::linear, Rule::deltanet, Rule::gdn, Rule::qdelta}) {
      const Row row = measure(rule);
      if (rule == Rule::linear) print_heading(row);
      print(rule, row);
      worst = std::max({worst, row.recurrent.error, row.chunked.error});
    }
    const bool agree = worst <= tolerance();
    std::printf("\n%s with the f64 reference within %.0e (relative error of outputs and states).\n",
                agree ? "All agree" : "NOT ALL agree", tolerance());
    return agree ? kSuccess : kDisagreement;
  }

 private:
  static constexpr int kTokens = 1024;
  static constexpr int kHeads = 8;
  static constexpr int kHeadSize = 128;

  struct Cell {
    double error;
    Timing timing;
    const char* kernel;
  };
  struct Row {
    Cell recurrent;
    Cell chunked;
  };

  /// A GPU's tensor cores take 16-bit operands.
  [[nodiscard]] DType type() const { return job_.device == "cuda" ? DType::bf16 : DType::f32; }

  /// In bf16, two roundings: that of the operands, and that of the output.
  [[nodiscard]] double tolerance() const { return type() == DType::bf16 ? 8e-3 : 2e-6; }

  [[nodiscard]] Row measure(Rule rule) const {
    casefile::CaseFile file{generate({.rule = rule,
                                      .decay = rule == Rule::linear ? Decay::none : Decay::per_head,
                                      .tokens = kTokens,
                                      .query_heads = kHeads,
                                      .key_heads = kHeads,
                                      .value_heads = kHeads,
                                      .key_dim = kHeadSize,
                                      .value_dim = kHeadSize,
                                      .dtype = type()})};
    compute({.method = "reference"}, file);
    const Results want = std::move(file.results);
    const auto by = [&](const char* method) {
      Job job = job_;
      job.method = method;
      const Timing timing = compute(job, file);
      return Cell{std::max(relative_error(file.results.out, want.out),
                           relative_error(file.results.final_state, want.final_state)),
                  timing, choose_kernels(job, file).forward.kernel};
    };
    return {by("recurrent"), by("chunked")};
  }

  void print_heading(const Row& row) const {
    std::printf("%s on %s: %d tokens, %d heads of %d x %d, %s\n\n", name_and_version().c_str(),
                row.chunked.timing.executor.c_str(), kTokens, kHeads, kHeadSize, kHeadSize,
                name_of(type()));
    std::printf("%-17s%30s%30s\n", "", "token by token", "chunked");
    std::printf("%-17s%30s%30s\n%-17s", "kernel", row.recurrent.kernel, row.chunked.kernel, "rule");
    for (int i = 0; i < 2; ++i) std::printf("%12s%8s%10s", "error", "ms", "tokens/s");
    std::printf("\n");
  }

  static void print(Rule rule, const Row& row) {
    constexpr const char* kTitles[] = {"", "linear attention", "DeltaNet", "Gated DeltaNet",
                                       "Q-Delta"};
    std::printf("%-17s", kTitles[static_cast<int>(rule)]);
    for (const Cell* cell : {&row.recurrent, &row.chunked}) {
      const double seconds = cell->timing.forward;
      std::printf("%12.1e%8.2f%10.0f", cell->error, 1e3 * seconds, kTokens / seconds);
    }
    std::printf("\n");
  }

  Job job_{.repeat = 5};
};

const Register<Demo> kDemo("demo", "Run the four rules both ways, and print agreement and speed");

}  // namespace
}  // namespace qdelta::cli
