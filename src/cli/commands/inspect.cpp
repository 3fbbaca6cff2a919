// qdelta inspect: what the theory says of a case.
#include <cstdio>
#include <ostream>

#include "casefile/output.hpp"
#include "cli/command.hpp"
#include "qdelta/theory/summary.hpp"
#include "qdelta/theory/tracer.hpp"

namespace qdelta::cli {
namespace {

void print_statistics(const TraceSummary& s) {
  const std::pair<const char*, const Statistics*> rows[] = {
      {"beta a", &s.beta_a},
      {"error before a write", &s.error_before},
      {"error after it", &s.error_after},
      {"drift", &s.drift},
      {"drift with decay", &s.gated_drift},
      {"running bound", &s.running_bound},
      {"closed bound", &s.closed_bound},
      {"growth of the state", &s.growth},
      {"norm of the state", &s.state_norm},
      {"cosine of S'k, S'q", &s.cosine}};
  std::printf("\n%-22s %11s %11s %11s\n", "", "min", "mean", "max");
  for (const auto& [name, row] : rows) {
    std::printf("%-22s %11.4g %11.4g %11.4g\n", name, row->min, row->mean, row->max);
  }
}

void print_findings(const TraceSummary& s) {
  const auto count = [&](Index steps) {
    return std::to_string(steps) + " of " + std::to_string(s.steps) + " steps";
  };
  std::printf("\ncontraction  0 < beta a < 2 in %s\n", count(s.contracting).c_str());
  std::printf("tracking     the error is within its bounds in %s\n",
              count(s.steps - s.over_bound - s.not_finite).c_str());
  if (s.not_finite > 0) {
    std::printf("state        not finite after %s\n", count(s.not_finite).c_str());
  } else if (s.state_is_bounded()) {
    std::printf("state        bounded: no token stretches it by more than %.4g\n", s.growth.max);
  } else {
    std::printf("state        no guarantee: a token may stretch it by %.4g, which is not under 1\n",
                s.growth.max);
  }
  std::printf(
      "readouts     the strongest quarter of the directions of S'q holds %.1f%% of its\n"
      "             energy, and %.1f%% of that of S'k\n",
      100 * s.query_energy, 100 * s.key_energy_on_query);
}

void print_heads(const Trace& trace) {
  std::printf("\n%4s %11s %11s %11s %11s %11s %11s\n", "head", "mean beta a", "contracting",
              "mean drift", "mean cosine", "max growth", "max norm");
  for (Index head = 0; head < trace.beta_a.shape()[2]; ++head) {
    const TraceSummary s = summarize(trace, head);
    std::printf("%4s %11.4g %10.1f%% %11.4g %11.4g %11.4g %11.4g\n", std::to_string(head).c_str(),
                s.beta_a.mean,
                100 * static_cast<double>(s.contracting) / static_cast<double>(s.steps),
                s.drift.mean, s.cosine.mean, s.growth.max, s.state_norm.max);
  }
}

/// Tokens are counted from the start of their sequence.
void write_trace(std::ostream& csv, const Trace& trace, const detail::Problem& problem) {
  csv << "sequence,token,head";
  for (const auto& named : Trace::per_token()) csv << ',' << named.first;
  for (Index n = 0; n < problem.shape.sequences; ++n) {
    const detail::Sequence sequence = problem.sequence(n);
    for (Index t = 0; t < sequence.length(); ++t) {
      for (Index head = 0; head < problem.shape.value_heads; ++head) {
        csv << '\n' << n << ',' << t << ',' << head;
        for (const auto& named : Trace::per_token()) {
          csv << ',' << (trace.*named.second).view().get(sequence.row, sequence.begin + t, head);
        }
      }
    }
  }
}

void write_energies(std::ostream& csv, const Trace& trace, const detail::Problem& problem) {
  csv << "head,direction";
  for (const auto& named : Trace::per_head()) csv << ',' << named.first;
  for (Index head = 0; head < problem.shape.value_heads; ++head) {
    for (Index direction = 0; direction < problem.shape.value_dim; ++direction) {
      csv << '\n' << head << ',' << direction;
      for (const auto& named : Trace::per_head()) {
        csv << ',' << (trace.*named.second).view().get(head, direction);
      }
    }
  }
}

class Inspect : public Command {
 public:
  void declare(Arguments& arguments) override {
    arguments.required("CASE", path_, "A .safetensors file with q, k, v and the gates");
    arguments.option("--csv", trace_path_, "Save the trace: a row for each token and head");
    arguments.option("--energy-csv", energy_path_,
                     "Save the energy of the readouts: a row for each head and direction");
    arguments.case_options(overrides_);
  }

  int run() override {
    require_another_file("--csv", trace_path_, path_, "the case");
    require_another_file("--energy-csv", energy_path_, path_, "the case");
    require_another_file("--energy-csv", energy_path_, trace_path_, "the trace");
    const casefile::CaseFile file = load_case(path_, overrides_);
    if (file.transposed_gram) {
      throw Error("variant", "none, because the theory is that of the recurrence",
                  "transposed-gram");
    }
    const Case& c = file.problem;
    const Trace result = trace(c.inputs(), c.states());
    const detail::Problem problem = detail::validate_inputs(c.inputs(), c.states());
    const auto export_to = [&](const std::string& path, const auto& write) {
      if (path.empty()) return;
      casefile::write_whole(path, [&](std::ostream& csv) {
        csv.precision(17);
        write(csv, result, problem);
        csv << '\n';
      });
    };
    export_to(trace_path_, write_trace);
    export_to(energy_path_, write_energies);

    std::printf("%s: q %s, v %s\n", casefile::printable(path_).c_str(),
                to_string(c.q.shape()).c_str(), to_string(c.v.shape()).c_str());
    const TraceSummary summary = summarize(result);
    if (summary.steps == 0) {
      std::puts("no tokens, so nothing to trace");
      return kSuccess;
    }
    print_statistics(summary);
    print_findings(summary);
    print_heads(result);
    return kSuccess;
  }

 private:
  std::string path_;
  std::string trace_path_;
  std::string energy_path_;
  casefile::Metadata overrides_;
};

const Register<Inspect> kInspect("inspect", "Print what the theory says of a case");

}  // namespace
}  // namespace qdelta::cli
