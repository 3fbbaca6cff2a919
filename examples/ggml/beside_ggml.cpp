// Runs the adapter beside ggml's own operator, each in a graph on ggml's threads. With no argument
// it checks that they agree. With numbers of threads as arguments, it also times them.
#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml-cpp.h>
#include <ggml-cpu.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <random>
#include <span>
#include <stdexcept>
#include <string>

#include "gated_delta_net.hpp"

namespace {

struct Shape {
  std::int64_t batch, tokens, key_heads, heads, size, slots;
  bool per_key = false;
  bool strided = false;  ///< v is part of a wider tensor, as after a layer's convolution

  [[nodiscard]] std::int64_t outputs() const { return batch * tokens * heads * size; }
  [[nodiscard]] std::int64_t slot_size() const { return batch * heads * size * size; }
};

std::span<float> values_of(const ggml_tensor* tensor) {
  return {static_cast<float*>(tensor->data), static_cast<std::size_t>(ggml_nelements(tensor))};
}

/// Both graphs, on the same inputs. As in an engine, tensors get memory after the graphs are built.
class Graphs {
 public:
  Graphs(const Shape& s, int threads) : shape_(s), adapter_(threads) {
    ggml_context* context = context_.get();
    const auto tensor = [&](std::int64_t width, std::int64_t heads) {
      return ggml_new_tensor_4d(context, GGML_TYPE_F32, width, heads, s.tokens, s.batch);
    };
    ggml_tensor* q = tensor(s.size, s.key_heads);
    ggml_tensor* k = tensor(s.size, s.key_heads);
    ggml_tensor* wide = tensor(s.size, s.heads + (s.strided ? 3 : 0));
    ggml_tensor* v = ggml_view_4d(context, wide, s.size, s.heads, s.tokens, s.batch, wide->nb[1],
                                  wide->nb[2], wide->nb[3], 0);
    ggml_tensor* g = tensor(s.per_key ? s.size : 1, s.heads);
    ggml_tensor* beta = tensor(1, s.heads);
    ggml_tensor* state =
        ggml_new_tensor_4d(context, GGML_TYPE_F32, s.size, s.size, s.heads, s.batch);
    ours = graph_of(adapter_.gated_delta_net(context, q, k, v, g, beta, state, s.slots));
    theirs = graph_of(own_operator(state, q, k, v, g, beta));

    ggml_backend_cpu_set_n_threads(backend_.get(), threads);
    memory_.reset(ggml_backend_alloc_ctx_tensors(context, backend_.get()));
    ggml_backend_buffer_clear(memory_.get(), 0xff);  // NaN
    std::minstd_rand random(1);
    const auto draw = [&](ggml_tensor* to, float low, float high) {
      for (float& value : values_of(to)) value = std::uniform_real_distribution(low, high)(random);
    };
    const float unit = std::sqrt(3.0F / static_cast<float>(s.size));
    draw(q, -unit, unit);
    draw(k, -unit, unit);
    draw(wide, -1, 1);
    draw(state, -1, 1);
    draw(g, -0.2F, 0);
    draw(beta, 0, 1);
  }

  /// In seconds.
  double compute(ggml_cgraph* graph) const {
    const auto start = std::chrono::steady_clock::now();
    if (ggml_backend_graph_compute(backend_.get(), graph) != GGML_STATUS_SUCCESS) {
      throw std::runtime_error("ggml could not compute a graph");
    }
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

  /// The largest relative error among the outputs and the states that a rollback can reach.
  [[nodiscard]] double difference() const {
    compute(ours);
    compute(theirs);
    const Shape& s = shape_;
    double worst = error(0, 0, s.outputs());
    for (std::int64_t slot = 0; slot < std::min(s.tokens, s.slots); ++slot) {
      const std::int64_t their_slot = newest_last_ ? s.slots - 1 - slot : slot;
      worst = std::max(worst, error(s.outputs() + slot * s.slot_size(),
                                    s.outputs() + their_slot * s.slot_size(), s.slot_size()));
    }
    return worst;
  }

  ggml_cgraph* ours;
  ggml_cgraph* theirs;

 private:
  /// Before ggml 1.0 the state's shape gave the number of slots, and the newest came last.
  ggml_tensor* own_operator(ggml_tensor* state, auto*... inputs) {
    ggml_context* context = context_.get();
    const Shape& s = shape_;
    if constexpr (requires { ggml_gated_delta_net(context, inputs..., state, s.slots); }) {
      return ggml_gated_delta_net(context, inputs..., state, s.slots);
    } else {
      newest_last_ = true;
      const std::int64_t size = s.slot_size() / s.batch;
      ggml_tensor* flat = ggml_reshape_3d(context, state, size, 1, s.batch);
      if (s.slots > 1) flat = ggml_repeat_4d(context, flat, size, s.slots, s.batch, 1);
      return ggml_gated_delta_net(context, inputs..., flat);
    }
  }

  ggml_cgraph* graph_of(ggml_tensor* result) const {
    ggml_cgraph* graph = ggml_new_graph(context_.get());
    ggml_build_forward_expand(graph, result);
    return graph;
  }

  /// Infinite if either holds a NaN.
  [[nodiscard]] double error(std::int64_t at, std::int64_t their_at, std::int64_t count) const {
    const float* got = values_of(ggml_graph_node(ours, -1)).data() + at;
    const float* want = values_of(ggml_graph_node(theirs, -1)).data() + their_at;
    double difference = 0, norm = 0;
    for (std::int64_t i = 0; i < count; ++i) {
      difference += std::pow(got[i] - want[i], 2);
      norm += std::pow(want[i], 2);
    }
    return std::isnan(difference / norm) ? HUGE_VAL : std::sqrt(difference / norm);
  }

  Shape shape_;
  QdeltaForGgml adapter_;
  bool newest_last_ = false;
  ggml_backend_ptr backend_{ggml_backend_cpu_init()};
  ggml_context_ptr context_{
      ggml_init({32 * ggml_tensor_overhead() + 2 * ggml_graph_overhead(), nullptr, true})};
  ggml_backend_buffer_ptr memory_;
};

void print(const Shape& s, int threads) {
  std::printf("%2ld x %4ld, %2ld/%2ld heads of %3ld, %s, %ld slots, %2d threads: ", long(s.batch),
              long(s.tokens), long(s.key_heads), long(s.heads), long(s.size),
              s.per_key ? "per key " : "per head", long(s.slots), threads);
}

constexpr double kTolerance = 1e-5;

bool agree_everywhere() {
  constexpr Shape kShapes[] = {{1, 70, 2, 6, 64, 1},      {2, 37, 2, 4, 48, 1, true, true},
                               {5, 1, 2, 4, 128, 1},      {3, 1, 2, 4, 64, 4},
                               {2, 2, 1, 4, 64, 4},       {3, 4, 2, 4, 64, 4, false, true},
                               {2, 8, 2, 2, 40, 8, true}, {2, 45, 2, 4, 64, 3}};
  bool agree = true;
  for (const Shape& shape : kShapes) {
    for (const int threads : {1, 3}) {
      const double difference = Graphs(shape, threads).difference();
      print(shape, threads);
      std::printf("they differ by %.1e\n", difference);
      agree = agree && difference < kTolerance;
    }
  }
  return agree;
}

/// The fastest call of each, over turns of a tenth of a second.
void time_both(const Shape& shape, int threads) {
  const Graphs graphs(shape, threads);
  if (!(graphs.difference() < kTolerance)) throw std::runtime_error("the results differ");
  double best[2] = {HUGE_VAL, HUGE_VAL};
  for (int turn = 0; turn < 6; ++turn) {
    for (double spent = 0; spent < 0.1;) {
      const double seconds = graphs.compute(turn % 2 == 0 ? graphs.ours : graphs.theirs);
      best[turn % 2] = std::min(best[turn % 2], seconds);
      spent += seconds;
    }
  }
  print(shape, threads);
  std::printf("qdelta %.3g ms, ggml %.3g ms, %.1fx\n", 1e3 * best[0], 1e3 * best[1],
              best[1] / best[0]);
}

}  // namespace

int main(int argc, char** argv) try {
  if (!agree_everywhere()) return 1;
  constexpr Shape kTimed[] = {{1, 512, 16, 32, 128, 1},
                              {1, 1, 16, 32, 128, 1},
                              {32, 1, 16, 32, 128, 1},
                              {1, 4, 16, 32, 128, 4}};
  for (const char* threads : std::span(argv + 1, argv + argc)) {
    for (const Shape& shape : kTimed) time_both(shape, std::stoi(threads));
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}
