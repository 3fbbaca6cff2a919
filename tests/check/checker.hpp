// The checker behind plain declarations, so that only one unit compiles it.
#pragma once

#include <string>

#include "qdelta/check/generate.hpp"
#include "qdelta/check/kernel.hpp"

namespace qdelta::test {

Report checked(const Recording& recording, const CheckOptions& options = {});
KernelReport driven(const Kernel& kernel, const KernelOptions& options = {});

/// What `verify` gives.
struct Verified {
  Verdict verdict;
  Report recurrent, chunked;
  double out_apart;
};
Verified verified(const Case& c, const CheckOptions& options = {});
Verified verified(const Case& c, const Results& recurrent, const Results& chunked);

/// `change` gets the reference's stages, as A, T, W, U, P, states and Z, before they are judged.
Report checked_stages(const Case& c, Index chunk,
                      const std::function<void(const std::vector<Tensor*>&)>& change);

/// From the reference, stored in `type`.
Results exact_results(const Case& c, DType type);
Gradients exact_gradients(const Case& c, const Results& incoming, DType type);
Results authors_results(const Case& c, const Options& options = {});

/// Adds noise of the given relative size to part of a tensor.
void disturb(const MutableView& part, double size, Random& random);

/// Any shape and convention, for one rule and decay.
Recipe random_recipe(Random& random, Rule rule, Decay decay, DType dtype);
std::string in_words(const Recipe& recipe);

}  // namespace qdelta::test
