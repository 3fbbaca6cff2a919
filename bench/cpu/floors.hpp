// What the hardware can do at best, measured with the instruction set of the kernels.
#pragma once

#include <span>
#include <string_view>

namespace qdelta::bench {

/// Flops a second in f32, of multiply-adds on registers on every thread. The best of a few tries.
double fma_peak(std::string_view instruction_set, int threads);

/// Multiplies each value by `factor`: the least that a decode step has to do to its states.
void scale_in_place(std::string_view instruction_set, int threads, std::span<float> values,
                    float factor);

}  // namespace qdelta::bench
