// qdelta writes: the weight of every write in every output of a case.
#include <unistd.h>

#include <cmath>
#include <cstdio>
#include <filesystem>

#include "casefile/output.hpp"
#include "cli/command.hpp"
#include "qdelta/memory/weights.hpp"

namespace qdelta::cli {
namespace {

constexpr Index kMebibyte = 1 << 20;

/// 4 GiB, or half of the machine's memory if that is less.
Index default_size_limit() {
  const Index installed = Index{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE) / kMebibyte;
  return installed > 1 ? std::min<Index>(installed / 2, 4096) : 4096;
}

class Writes : public Command {
 public:
  void declare(Arguments& arguments) override {
    arguments.required("CASE", input_, "A .safetensors file with q, k, v and the gates");
    arguments.required("-o,--output", output_,
                       "Where to save `weights` [B, H, T, T], by query and then by write");
    arguments.choice("--write", write_, {"value", "residual"},
                     "What a write is: beta k v^T, or the net change k z^T");
    arguments.option("--last", last_, 0, Index{1} << 40,
                     "Only this many queries, from the end; 0 for all");
    arguments.option("--max-size", limit_, 1, Index{1} << 30, "Refuse weights of more MiB");
    arguments.case_options(overrides_);
  }

  int run() override {
    require_another_file("--output", output_, input_, "the case");
    const casefile::CaseFile file = load_case(input_, overrides_);
    if (file.transposed_gram) {
      throw Error("variant", "none, because only the recurrence is a sum of writes",
                  "transposed-gram");
    }
    const Case& c = file.problem;
    const Shape shape = c.shape();
    const Index first = last_ > 0 ? std::max<Index>(shape.tokens - last_, 0) : 0;
    require_room({shape.batch, shape.output_heads(), shape.tokens - first, shape.tokens});
    const auto write = write_ == "value" ? memory::Write::value : memory::Write::residual;
    save(memory::weights(c.inputs(), c.states(), write, memory::Span{first, shape.tokens}), first);
    return kSuccess;
  }

 private:
  void require_room(const Dims& weights) const {
    double size = 8.0 / kMebibyte;
    for (const Index axis : weights) size *= static_cast<double>(axis);
    if (size <= static_cast<double>(limit_)) return;
    char needed[64];
    std::snprintf(needed, sizeof needed, "%.0f MiB for ", std::ceil(size));
    throw Error("weights", "at most " + std::to_string(limit_) + " MiB",
                needed + to_string(weights) + ". Ask for fewer queries with --last, or raise " +
                    "--max-size");
  }

  void save(memory::Weights found, Index first_query) const {
    char scale[32];
    std::snprintf(scale, sizeof scale, "%.17g", found.scale);
    casefile::Archive archive{.metadata = {{"source", name_and_version()},
                                           {"write", write_},
                                           {"scale", scale},
                                           {"first_query", std::to_string(first_query)}}};
    archive.tensors["weights"] = std::move(found.weights);
    archive.tensors["contents"] = std::move(found.contents);
    archive.tensors["rest"] = std::move(found.rest);
    casefile::write_archive(std::filesystem::path(output_), archive);
  }

  std::string input_;
  std::string output_;
  std::string write_ = "value";
  Index last_ = 0;
  Index limit_ = default_size_limit();
  casefile::Metadata overrides_;
};

const Register<Writes> kWrites("writes", "Save the weight of every write in every output");

}  // namespace
}  // namespace qdelta::cli
