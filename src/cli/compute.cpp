#include "cli/compute.hpp"

#include <algorithm>
#include <chrono>
#include <limits>

#include "qdelta/reference/transposed_gram.hpp"
#include "reference/compiled.hpp"
#include "runtime/runtime.hpp"

#ifdef QDELTA_WITH_CUDA
#include "cuda/backend.hpp"
#endif

namespace qdelta::cli {
namespace {

/// One pass over a case, with everything but the executor decided.
struct Pass {
  casefile::CaseFile& file;
  Options options;
  Index repeat;
  DType out_type;
  DType wide_type;  ///< of the arithmetic, the final state and the gradients

  template <class Where, class Call>
  double seconds(Where& executor, const Call& call) const {
    if constexpr (requires { executor.seconds(); }) {
      call();  // it repeats the work itself, without the copies to and from its device
      return executor.seconds();
    } else {
      std::chrono::duration<double> best(std::numeric_limits<double>::infinity());
      for (Index run = 0; run < repeat; ++run) {
        const auto start = std::chrono::steady_clock::now();
        call();
        best = std::min<decltype(best)>(best, std::chrono::steady_clock::now() - start);
      }
      return best.count();
    }
  }

  [[nodiscard]] OutputGradients incoming() const {
    return {file.incoming.out, file.incoming.final_state};
  }
};

template <class Where>
concept Differentiates = requires(Where& executor, const detail::BackwardProblem& problem) {
  executor.run(problem);
};

template <class Where>
Timing run_pass(const Pass& pass, Where& executor, const std::string& name) {
  casefile::CaseFile& file = pass.file;
  const Case& c = file.problem;
  Results& results = file.results = c.blank_results(pass.out_type, pass.wide_type);
  Timing timing{name};
  timing.forward = pass.seconds(executor, [&] {
    forward(executor, c.inputs(), c.states(results.final_state), results.out, pass.options);
  });
  file.gradients = {};
  if constexpr (Differentiates<Where>) {
    if (!file.has_incoming()) return timing;
    file.gradients = c.blank_gradients(pass.wide_type);
    timing.backward = pass.seconds(executor, [&] {
      backward(executor, c.inputs(), c.states(), pass.incoming(), file.gradients.views(),
               pass.options);
    });
  }
  return timing;
}

/// A kernel is chosen by the types and strides of the results too, so they are made here.
template <class Where>
Choices explain_pass(const Pass& pass, Where& executor, const std::string& name) {
  const Case& c = pass.file.problem;
  Results results = c.blank_results(pass.out_type, pass.wide_type);
  Choices choices{name};
  choices.forward =
      explain(executor, c.inputs(), c.states(results.final_state), results.out, pass.options);
  if constexpr (Differentiates<Where>) {
    if (!pass.file.has_incoming()) return choices;
    Gradients gradients = c.blank_gradients(pass.wide_type);
    choices.backward = explain_backward(executor, c.inputs(), c.states(), pass.incoming(),
                                        gradients.views(), pass.options);
  }
  return choices;
}

template <class Use>
auto with_textbook(const Job& job, casefile::CaseFile& file, const Use& use) {
  const std::string name = file.transposed_gram ? "the variant transposed-gram" : "the reference";
  if (job.device != "cpu") throw Error("--device", "cpu, for " + name, job.device);
  Pass pass{file, {}, job.repeat, DType::f64, DType::f64};
  if (!file.transposed_gram) return use(pass, runtime::Reference{}, name);
  if (file.has_incoming()) {
    throw Error("grad_out", "none, because " + name + " has no backward pass", "a gradient");
  }
  if (job.method == "recurrent") pass.options.method = Method::recurrent;  // which it refuses
  if (job.chunk > 0) file.variant_chunk = job.chunk;
  if (file.variant_chunk == 0) file.variant_chunk = detail::kAuthorsChunk;
  pass.options.chunk = file.variant_chunk;
  return use(pass, TransposedGram{}, name);
}

/// Returns `use(pass, executor, its name)` for the executor that the job asks for.
template <class Use>
auto with_executor(const Job& job, casefile::CaseFile& file, const Use& use) {
  if (job.method == "reference" || file.transposed_gram) return with_textbook(job, file, use);
  const Case& c = file.problem;
  const Precision precision = detail::validate_inputs(c.inputs(), c.states()).options.precision;
  const DType wide_type = precision == Precision::f64 ? DType::f64 : DType::f32;
  Pass pass{file, {.chunk = job.chunk}, job.repeat, c.v.dtype(), wide_type};
  for (const Method method : {Method::recurrent, Method::chunked}) {
    if (job.method == name_of(method)) pass.options.method = method;
  }
  if (job.device == "cuda") {
#ifdef QDELTA_WITH_CUDA
    runtime::StagedCuda gpu({.repeat = job.repeat});
    return use(pass, gpu, gpu.name());
#else
    throw Error("--device", "cpu, because this program was built without CUDA (make demo CUDA=1)",
                "cuda");
#endif
  }
  runtime::Cpu cpu = runtime::cpu({.threads = static_cast<int>(job.threads)});
  const char* unit = cpu.threads() == 1 ? " thread" : " threads";
  return use(pass, cpu, cpu.instruction_set() + (", " + std::to_string(cpu.threads())) + unit);
}

}  // namespace

void Job::declare_method(Arguments& arguments) {
  arguments.choice("--method", method, {"auto", "reference", "recurrent", "chunked"},
                   "How to compute. The reference is the textbook token loop, in F64");
  arguments.option("--chunk", chunk, 0, 1 << 30, "Tokens per chunk; 0 to have it picked");
}

void Job::declare_hardware(Arguments& arguments) {
  arguments.choice("--device", device, {"cpu", "cuda"}, "Where to compute");
  arguments.option("--threads", threads, 0, 1024, "The most threads to use; 0 for all");
}

Timing compute(const Job& job, casefile::CaseFile& file) {
  return with_executor(job, file, [](auto&&... chosen) { return run_pass(chosen...); });
}

Choices choose_kernels(const Job& job, casefile::CaseFile& file) {
  return with_executor(job, file, [](auto&&... chosen) { return explain_pass(chosen...); });
}

}  // namespace qdelta::cli
