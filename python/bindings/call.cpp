#include "call.hpp"

namespace qdelta::python {

// The fields come in the order that qdelta/_call.py declares them.
Call::Call(const nb::tuple& fields) {
  std::size_t position = 0;
  const auto next = [&]() -> nb::object {
    if (position >= fields.size()) throw nb::type_error("expected a Call");
    return fields[position++];
  };
  inputs.q = arrays.read("q", next());
  inputs.k = arrays.read("k", next());
  v = next();
  inputs.v = arrays.read("v", v);
  inputs.log_decay = arrays.read("g", next());
  inputs.beta = arrays.read("beta", next());
  inputs.lambda = arrays.read("lam", next());
  inputs.x = arrays.read("x", next());
  states.initial = arrays.read("initial_state", next());
  inputs.cu_seqlens = arrays.read("cu_seqlens", next());

  if (const nb::object scale = next(); !scale.is_none()) {
    inputs.scale = scalar<double>("scale", scale, "a number or None");
  }
  const nb::object l2norm = next();
  // As a case file's metadata has it, "false" would be true.
  if (nb::isinstance<nb::str>(l2norm))
    throw Error("l2norm", "True or False", nb::repr(l2norm).c_str());
  inputs.l2norm = static_cast<bool>(nb::bool_(nb::handle(l2norm)));
  inputs.rule = choice<Rule>("rule", next(), {"auto", "linear", "deltanet", "gdn", "qdelta"});
  inputs.head_map = choice<HeadMap>("head_map", next(), {"interleaved", "tiled"});
  states.layout = choice<StateLayout>("state_layout", next(), {"kv", "vk"});
  const int method = choice<int>("method", next(), {"auto", "recurrent", "chunked", "reference"});
  reference = method > static_cast<int>(Method::chunked);
  options.method = reference ? Method::automatic : static_cast<Method>(method);
  options.chunk = scalar<Index>("chunk", next(), "an integer");
  transposed_gram = choice<bool>("variant", next(), {"none", "transposed-gram"});
  next();  // The thread count depends on the kind of array, and comes separately.

  inputs.raw.decay = arrays.read("alpha", next());
  inputs.raw.a = arrays.read("a", next());
  inputs.raw.a_log = arrays.read("a_log", next());
  inputs.raw.dt_bias = arrays.read("dt_bias", next());
  inputs.raw.beta_logit = arrays.read("beta_logit", next());
  inputs.raw.lambda_logit = arrays.read("lam_logit", next());
  inputs.raw.beta_max = scalar<double>("beta_max", next(), "a number");
}

}  // namespace qdelta::python
