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

  template <class Where>
  Timing on(Where&& executor, const std::string& name) const {
    const Case& c = file.problem;
    Results& results = file.results = c.blank_results(out_type, wide_type);
    Timing timing{name, seconds(executor, [&] {
                    forward(executor, c.inputs(), c.states(results.final_state), results.out,
                            options);
                  })};
    file.gradients = {};
    if (!file.has_incoming()) return timing;
    if constexpr (requires(detail::BackwardProblem problem) { executor.run(problem); }) {
      file.gradients = c.blank_gradients(wide_type);
      timing.backward = seconds(executor, [&] {
        backward(executor, c.inputs(), c.states(), {file.incoming.out, file.incoming.final_state},
                 file.gradients.views(), options);
      });
      return timing;
    } else {
      throw Error("grad_o", "none, because " + name + " has no backward pass", "a gradient");
    }
  }
};

DType widest_input(const Case& c) {
  for (const Tensor* input :
       {&c.q, &c.k, &c.v, &c.log_decay, &c.beta, &c.lambda, &c.x, &c.initial_state}) {
    if (*input && input->dtype() == DType::f64) return DType::f64;
  }
  return DType::f32;
}

Timing compute_textbook(const Job& job, casefile::CaseFile& file) {
  const char* name = file.transposed_gram ? "the variant transposed-gram" : "the reference";
  if (job.device != "cpu") throw Error("--device", std::string("cpu, for ") + name, job.device);
  Pass pass{file, {}, job.repeat, DType::f64, DType::f64};
  if (!file.transposed_gram) return pass.on(runtime::Reference{}, name);
  if (job.method == "recurrent") pass.options.method = Method::recurrent;  // which it refuses
  if (job.chunk > 0) file.variant_chunk = job.chunk;
  if (file.variant_chunk == 0) file.variant_chunk = detail::kAuthorsChunk;
  pass.options.chunk = file.variant_chunk;
  return pass.on(TransposedGram{}, name);
}

}  // namespace

void Job::declare_hardware(Arguments& arguments) {
  arguments.choice("--device", device, {"cpu", "cuda"}, "Where to compute");
  arguments.option("--threads", threads, 0, 1024, "The most threads to use; 0 for all");
}

Timing compute(const Job& job, casefile::CaseFile& file) {
  if (job.method == "reference" || file.transposed_gram) return compute_textbook(job, file);
  Pass pass{
      file, {.chunk = job.chunk}, job.repeat, file.problem.v.dtype(), widest_input(file.problem)};
  for (const Method method : {Method::recurrent, Method::chunked}) {
    if (job.method == name_of(method)) pass.options.method = method;
  }
  if (job.device == "cuda") {
#ifdef QDELTA_WITH_CUDA
    runtime::StagedCuda gpu({.repeat = job.repeat});
    return pass.on(gpu, gpu.name());
#else
    throw Error("--device", "cpu, because this program was built without CUDA (make demo CUDA=1)",
                "cuda");
#endif
  }
  runtime::Cpu cpu = runtime::cpu({.threads = static_cast<int>(job.threads)});
  return pass.on(cpu, cpu.instruction_set() + (", " + std::to_string(cpu.threads())) +
                          (cpu.threads() == 1 ? " thread" : " threads"));
}

}  // namespace qdelta::cli
