// The checker, on kernels and arrays in Python. qdelta/_check.py and _verify.py are the other half.
#include "qdelta/check.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <exception>
#include <stdexcept>
#include <type_traits>

#include "call.hpp"
#include "gil.hpp"

namespace qdelta::python {
namespace {

/// Carries KeyboardInterrupt and its like past the checker, which reports any std::exception.
struct Interruption {
  std::exception_ptr cause;
};

template <class Function>
auto with_python(const Function& function) {
  const WithGil held;
  try {
    return sleeping_at_exit(function);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw Interruption{std::current_exception()};
    throw std::runtime_error(nb::repr(error.value()).c_str());
  }
}

/// Returns `work()`, which runs without the GIL and may call back into Python.
template <class Work>
auto without_python(const Work& work) {
  try {
    const WithoutGil released;
    return work();
  } catch (const Interruption& interruption) {
    std::rethrow_exception(interruption.cause);
  }
}

/// Copies of the case's tensors, and the conventions that are not the default ones, as keywords of
/// `qdelta.forward`. The gates that are given imply the rule.
nb::dict keywords_of(const Case& c) {
  const Recording blank;
  detail::StoredCall call(c, blank.results, blank.incoming, blank.gradients);
  detail::StoredCall defaults(blank.inputs, blank.results, blank.incoming, blank.gradients);
  nb::dict keywords;
  detail::for_each_tensor(
      [&](const detail::Argument& argument, const Tensor& tensor) {
        if (tensor) keywords[argument.python] = to_numpy(tensor);
      },
      call);
  detail::for_each_option(
      [&]<class Value>(const detail::Argument& option, const Value& value, const Value& usual) {
        if (value == usual || std::is_same_v<Value, Rule>) return;
        if constexpr (std::is_enum_v<Value>) {
          keywords[option.python] = detail::kWords<Value>[static_cast<std::size_t>(value)];
        } else {
          keywords[option.python] = value;
        }
      },
      call, defaults);
  return keywords;
}

Tensor entry_of(const nb::object& results, const char* name) {
  Arrays arrays;
  const View found = arrays.read(name, results.attr("get")(name));
  return found ? Tensor(found) : Tensor();
}

/// Fills the results and gradients of a recording from a mapping, by their Python names.
void read_results(const nb::object& named, Recording& r) {
  detail::StoredCall call(r.inputs, r.results, r.incoming, r.gradients);
  detail::for_each_tensor(
      [&](const detail::Argument& argument, Tensor& tensor) {
        if (!argument.is(detail::kWritten) && !argument.is(detail::kGradient)) return;
        tensor = entry_of(named, argument.python);
      },
      call);
}

Recording results_in(const nb::object& named) {
  Recording r;
  read_results(named, r);
  return r;
}

Kernel as_kernel(nb::handle adapter) {
  return [adapter](const Case& c) {
    return with_python(
        [&] { return results_in(adapter.attr("forward")(keywords_of(c), c.strided)).results; });
  };
}

BackwardKernel as_backward_kernel(nb::handle adapter) {
  return [adapter](const Case& c, const Results& incoming) {
    return with_python([&] {
      return results_in(adapter.attr("backward")(keywords_of(c), c.strided, to_numpy(incoming.out),
                                                 to_numpy(incoming.final_state)))
          .gradients;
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
  for (const nb::handle name : items_of(from, "skip")) {
    s.skip.push_back(choice<InputKind>("skip", name, detail::kKindNames));
  }
  for (const auto& [field, sizes] : {std::pair{"key_dims", &s.key_dims},
                                     {"value_dims", &s.value_dims},
                                     {"lengths", &s.lengths}}) {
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
                                    {"hard_inputs", &s.hard_inputs},
                                    {"strided", &s.strided}}) {
    *flag = scalar<bool>(field, from.attr(field), "True or False");
  }
  return s;
}

nb::object text_or_none(const std::string& text) {
  return text.empty() ? nb::none() : nb::cast(text);
}

nb::dict errors_of(const std::vector<Comparison>& tensors) {
  nb::dict errors;
  for (const Comparison& tensor : tensors) errors[tensor.tensor.c_str()] = tensor.error;
  return errors;
}

/// The fields of the Python class `Report`.
nb::dict fields_of(const Report& report) {
  nb::dict fields;
  fields["ok"] = report.ok;
  fields["diagnosis"] = text_or_none(report.diagnosis);
  fields["wrong"] = report.first_wrong() ? nb::cast(report.first_wrong()->tensor) : nb::none();
  fields["errors"] = errors_of(report.tensors);
  fields["cases"] = 1;
  fields["failure"] = nb::none();
  fields["text"] = to_string(report);
  fields["term"] = text_or_none(report.term);
  fields["reason"] = text_or_none(report.reason);
  nb::dict tolerances;
  for (const Comparison& c : report.tensors) tolerances[c.tensor.c_str()] = c.tolerance;
  fields["tolerances"] = tolerances;
  return fields;
}

nb::dict fields_of(const KernelReport& report) {
  nb::dict fields = fields_of(static_cast<const Report&>(report));
  fields["cases"] = report.cases;
  if (report.failure) fields["failure"] = keywords_of(report.failure->inputs);
  fields["text"] = to_string(report);
  fields["original_errors"] = errors_of(report.original);
  nb::dict kinds;
  for (const KindReport& kind : report.kinds) {
    kinds[name_of(kind.kind)] =
        nb::make_tuple(name_of(kind.verdict()), text_or_none(kind.example.diagnosis), kind.cases,
                       kind.error, text_or_none(kind.tensor));
  }
  fields["kinds"] = kinds;
  return fields;
}

std::optional<double> tolerance_of(nb::handle tolerance) {
  return scalar<std::optional<double>>("tolerance", tolerance, "a number or None");
}

nb::dict check_kernel(nb::handle adapter, bool gradients, nb::handle supports, nb::handle cases,
                      nb::handle seed, nb::handle tolerance, nb::handle chunk,
                      const std::string& save_to) {
  const KernelOptions options{
      .supports = support_of(supports),
      .backward = gradients ? as_backward_kernel(adapter) : BackwardKernel(),
      .cases = scalar<Index>("cases", cases, "an integer"),
      .seed = scalar<std::uint64_t>("seed", seed, "0 to 2^64 - 1"),
      .save_to = save_to,
      .check = {.tolerance = tolerance_of(tolerance),
                .chunk = scalar<Index>("chunk", chunk, "an integer")}};
  KernelReport report = without_python([&] { return qdelta::check(as_kernel(adapter), options); });
  if (nb::cast<bool>(adapter.attr("withholds_state"))) {
    detail::checker::set_cannot_tell(
        report, "the kernel returns None for the final state, even when asked for it",
        "wrap it so that it returns the state, or the output alone if it has none");
  }
  return fields_of(report);
}

/// A call on host arrays, and how to judge it.
struct Request {
  Request(const nb::tuple& fields, nb::handle tolerance, nb::handle progress) {
    const Call call(fields);
    inputs = to_case(call.inputs, call.states);
    options = {tolerance_of(tolerance), call.options.chunk, call.transposed_gram, call.threads};
    if (progress.is_none()) return;
    options.progress = [progress](Index done, Index total) {
      const WithGil held;
      sleeping_at_exit([&] { progress(done, total); });
    };
  }

  Case inputs;
  CheckOptions options;
};

nb::dict check_results(const nb::tuple& fields, const nb::object& results, nb::handle tolerance,
                       nb::handle progress) {
  Request request(fields, tolerance, progress);
  Recording r{std::move(request.inputs)};
  read_results(results, r);
  return fields_of(without_python([&] { return qdelta::check(r, request.options); }));
}

/// `no_chunks` says why the chunked method did not run, or is empty.
nb::dict verify_results(const nb::tuple& fields, const nb::object& recurrent,
                        const nb::object& chunked, const std::string& no_chunks,
                        nb::handle tolerance, nb::handle progress) {
  Request request(fields, tolerance, progress);
  Results first = results_in(recurrent).results;
  Results second = results_in(chunked).results;
  Verification v = without_python([&] {
    return qdelta::verify(std::move(request.inputs), std::move(first), std::move(second),
                          request.options);
  });
  if (!no_chunks.empty()) {
    detail::checker::require_chunks(v,
                                    {.method = Method::recurrent, .obstacle = no_chunks.c_str()});
  }
  nb::dict found;
  found["verdict"] = name_of(v.verdict());
  found["recurrent"] = fields_of(v.recurrent);
  found["chunked"] = fields_of(v.chunked);
  found["apart"] = errors_of(
      {{.tensor = "o", .error = v.out_apart}, {.tensor = "final_state", .error = v.state_apart}});
  found["text"] = to_string(v);
  return found;
}

nb::dict reference_stages(const nb::tuple& fields) {
  const Request request(fields, nb::none(), nb::none());
  Stages all = without_python([&] { return stages(request.inputs, request.options.chunk); });
  nb::dict named;
  for (const auto& stage : detail::checker::kStageFields) {
    named[stage.name] = to_numpy(std::move(all.*stage.tensor));
  }
  return named;
}

nb::dict compare_stages(const nb::tuple& fields, const nb::object& named, nb::handle tolerance) {
  const Request request(fields, tolerance, nb::none());
  Stages theirs;
  for (const auto& stage : detail::checker::kStageFields) {
    theirs.*stage.tensor = entry_of(named, stage.name);
  }
  return fields_of(
      without_python([&] { return check_stages(request.inputs, theirs, request.options); }));
}

const Binding kCheck([](nb::module_& module) {
  const auto any = nb::arg().none();
  module.def("check", check_kernel, any, any, any, any, any, any, any, any);
  module.def("check_results", check_results, any, any, any, any);
  module.def("verify", verify_results, any, any, any, any, any, any);
  module.def("stages", reference_stages);
  module.def("check_stages", compare_stages, any, any, any);
});

}  // namespace
}  // namespace qdelta::python
