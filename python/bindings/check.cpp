// The checker, on a kernel written in Python. qdelta/_check.py is the other half.
#include "qdelta/check.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <exception>
#include <stdexcept>

#include "call.hpp"

namespace qdelta::python {
namespace {

/// Carries KeyboardInterrupt and its like past the checker, which reports any std::exception.
struct Interruption {
  std::exception_ptr cause;
};

template <class Function>
auto with_python(const Function& function) {
  const nb::gil_scoped_acquire acquired;
  try {
    return function();
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw Interruption{std::current_exception()};
    throw std::runtime_error(nb::repr(error.value()).c_str());
  }
}

/// Copies of the case's tensors, and its conventions, as keywords of `qdelta.forward`.
nb::dict keywords_of(const Case& c) {
  nb::dict keywords;
  const std::pair<const char*, const Tensor&> tensors[] = {{"q", c.q},
                                                           {"k", c.k},
                                                           {"v", c.v},
                                                           {"g", c.log_decay},
                                                           {"beta", c.beta},
                                                           {"lam", c.lambda},
                                                           {"x", c.x},
                                                           {"initial_state", c.initial_state},
                                                           {"cu_seqlens", c.cu_seqlens}};
  for (const auto& [name, tensor] : tensors) {
    if (tensor) keywords[name] = to_numpy(tensor);
  }
  if (c.scale) keywords["scale"] = *c.scale;
  if (c.l2norm) keywords["l2norm"] = true;
  if (c.head_map == HeadMap::tiled) keywords["head_map"] = "tiled";
  if (c.state_layout == StateLayout::vk) keywords["state_layout"] = "vk";
  return keywords;
}

Tensor entry_of(const nb::object& results, const char* name) {
  Arrays arrays;
  const View found = arrays.read(name, results.attr("get")(name));
  return found ? Tensor(found) : Tensor();
}

Kernel as_kernel(nb::handle function) {
  return [function](const Case& c) {
    return with_python([&] {
      const nb::object results = function(keywords_of(c));
      return Results{entry_of(results, "out"), entry_of(results, "final_state")};
    });
  };
}

BackwardKernel as_backward_kernel(nb::handle function) {
  if (function.is_none()) return {};
  return [function](const Case& c, const Results& incoming) {
    return with_python([&] {
      const nb::object found =
          function(keywords_of(c), to_numpy(incoming.out), to_numpy(incoming.final_state));
      const auto of = [&](const char* name) { return entry_of(found, name); };
      return Gradients{of("q"),    of("k"),   of("v"), of("g"),
                       of("beta"), of("lam"), of("x"), of("initial_state")};
    });
  };
}

nb::list items_of(nb::handle object, const char* field) {
  const nb::object items = object.attr(field);
  if (nb::isinstance<nb::str>(items) || !nb::hasattr(items, "__iter__")) {
    throw Error(field, "a list", nb::repr(items).c_str());
  }
  return nb::list(nb::handle(items));
}

Support support_of(nb::handle from) {
  Support s;
  const auto choices = [&]<class Enum>(std::vector<Enum>& to, const char* field, int first,
                                       std::initializer_list<const char*> names) {
    to.clear();
    for (const nb::handle name : items_of(from, field)) {
      to.push_back(static_cast<Enum>(first + choice<int>(field, name, names)));
    }
  };
  choices(s.rules, "rules", static_cast<int>(Rule::linear),
          {"linear", "deltanet", "gdn", "qdelta"});
  choices(s.decays, "decays", 0, {"none", "head", "key"});
  choices(s.dtypes, "dtypes", 0, {"float64", "float32", "float16", "bfloat16"});
  choices(s.head_maps, "head_maps", 0, {"interleaved", "tiled"});
  choices(s.state_layouts, "state_layouts", 0, {"kv", "vk"});
  for (const auto& [field, sizes] :
       {std::pair{"key_dims", &s.key_dims}, {"value_dims", &s.value_dims}}) {
    for (const nb::handle size : items_of(from, field)) {
      sizes->push_back(scalar<Index>(field, size, "integers"));
    }
  }
  for (const auto& [field, flag] : {std::pair{"initial_state", &s.initial_state},
                                    {"scale", &s.scale},
                                    {"l2norm", &s.l2norm},
                                    {"packed", &s.packed},
                                    {"grouped_values", &s.grouped_values},
                                    {"grouped_queries", &s.grouped_queries},
                                    {"x", &s.x},
                                    {"hard_inputs", &s.hard_inputs}}) {
    *flag = scalar<bool>(field, from.attr(field), "True or False");
  }
  return s;
}

/// The fields of the Python class `Report`.
nb::dict fields_of(const KernelReport& report) {
  nb::dict errors;
  for (const Comparison& tensor : report.tensors) errors[tensor.tensor.c_str()] = tensor.error;
  nb::dict fields;
  fields["ok"] = report.ok;
  fields["diagnosis"] = report.ok ? nb::none() : nb::cast(report.diagnosis);
  fields["wrong"] = report.first_wrong() ? nb::cast(report.first_wrong()->tensor) : nb::none();
  fields["errors"] = errors;
  fields["cases"] = report.cases;
  fields["failure"] = nb::none();
  if (report.failure) fields["failure"] = keywords_of(report.failure->inputs);
  fields["text"] = to_string(report);
  return fields;
}

nb::dict check_kernel(nb::handle kernel, nb::handle backward, nb::handle supports, nb::handle cases,
                      nb::handle seed, nb::handle tolerance, nb::handle chunk,
                      const std::string& save_to) {
  const KernelOptions options{.supports = support_of(supports),
                              .backward = as_backward_kernel(backward),
                              .cases = scalar<Index>("cases", cases, "an integer"),
                              .seed = scalar<std::uint64_t>("seed", seed, "0 to 2^64 - 1"),
                              .save_to = save_to,
                              .check = {.tolerance = scalar<std::optional<double>>(
                                            "tolerance", tolerance, "a number or None"),
                                        .chunk = scalar<Index>("chunk", chunk, "an integer")}};
  KernelReport report;
  try {
    const nb::gil_scoped_release released;
    report = qdelta::check(as_kernel(kernel), options);
  } catch (const Interruption& interruption) {
    std::rethrow_exception(interruption.cause);
  }
  return fields_of(report);
}

const Binding kCheck([](nb::module_& module) {
  const auto any = nb::arg().none();
  module.def("check", check_kernel, any, any, any, any, any, any, any, any);
});

}  // namespace
}  // namespace qdelta::python
