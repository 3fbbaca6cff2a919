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
      if (rule == Rule::linear) print_heading(row.chunked.timing.executor);
      print(rule, row);
      worst = std::max({worst, row.recurrent.error, row.chunked.error});
    }
    const bool agree = worst <= kTolerance;
    std::printf("\n%s with the f64 reference within %.0e (relative error of outputs and states).\n",
                agree ? "All agree" : "NOT ALL agree", kTolerance);
    return agree ? kSuccess : kDisagreement;
  }

 private:
  static constexpr double kTolerance = 2e-6;
  static constexpr int kTokens = 1024;
  static constexpr int kHeads = 8;
  static constexpr int kHeadSize = 128;

  struct Cell {
    double error;
    Timing timing;
  };
  struct Row {
    Cell recurrent;
    Cell chunked;
  };

  [[nodiscard]] Row measure(Rule rule) const {
    casefile::CaseFile file{generate({.rule = rule,
                                      .decay = rule == Rule::linear ? Decay::none : Decay::per_head,
                                      .tokens = kTokens,
                                      .query_heads = kHeads,
                                      .key_heads = kHeads,
                                      .value_heads = kHeads,
                                      .key_dim = kHeadSize,
                                      .value_dim = kHeadSize})};
    compute({.method = "reference"}, file);
    const Results want = std::move(file.results);
    const auto by = [&](const char* method) {
      Job job = job_;
      job.method = method;
      const Timing timing = compute(job, file);
      return Cell{std::max(relative_error(file.results.out, want.out),
                           relative_error(file.results.final_state, want.final_state)),
                  timing};
    };
    return {by("recurrent"), by("chunked")};
  }

  static void print_heading(const std::string& executor) {
    std::printf("%s on %s: %d tokens, %d heads of %d x %d, f32\n\n", name_and_version().c_str(),
                executor.c_str(), kTokens, kHeads, kHeadSize, kHeadSize);
    std::printf("%-17s%30s%30s\n%-17s", "", "token by token", "chunked", "rule");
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
