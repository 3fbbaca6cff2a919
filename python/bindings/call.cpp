#include "call.hpp"

#include <functional>
#include <optional>
#include <type_traits>
#include <vector>

namespace qdelta::python {
namespace {

using detail::Argument;

void read(const char* name, nb::handle value, bool& option) {
  // As a case file's metadata has it, "false" would be true.
  if (nb::isinstance<nb::str>(value)) throw Error(name, "True or False", nb::repr(value).c_str());
  const int truth = PyObject_IsTrue(value.ptr());
  if (truth < 0) throw nb::python_error();
  option = truth != 0;
}

void read(const char* name, nb::handle value, Index& option) {
  option = scalar<Index>(name, value, "an integer");
}

void read(const char* name, nb::handle value, double& option) {
  option = scalar<double>(name, value, "a number");
}

template <class Number>
void read(const char* name, nb::handle value, std::optional<Number>& option) {
  if (value.is_none()) return;
  option = scalar<Number>(name, value,
                          std::is_integral_v<Number> ? "an integer or None" : "a number or None");
}

template <class Enum, class = std::enable_if_t<std::is_enum_v<Enum>>>
void read(const char* name, nb::handle value, Enum& option) {
  option = choice<Enum>(name, value, detail::kWords<Enum>);
}

void read_method(Call& call, nb::handle value) {
  static const std::vector<const char*> kWords = [] {
    std::vector<const char*> words(detail::kWords<Method>.begin(), detail::kWords<Method>.end());
    words.push_back("reference");
    return words;
  }();
  const auto method = choice<std::size_t>("method", value, kWords);
  call.reference = method + 1 == kWords.size();
  if (!call.reference) call.options.method = static_cast<Method>(method);
}

void require_library_of_q(const Call& call, const char* name, nb::handle array) {
  const bool numpy = is_numpy(call.q);
  if (numpy ? is_numpy(array) : is_torch(array)) return;
  const nb::object type = array.type().attr("__name__");
  throw Error(name, numpy ? "a NumPy array, as q is" : "a torch tensor, as q is",
              nb::str(nb::handle(type)).c_str());
}

/// How each keyword gets into a Call.
class Keywords {
 public:
  Keywords() {
    detail::tensor_table([&](const Argument& argument, auto field, auto) {
      add(argument.python, [name = argument.name, field](Call& call, nb::handle array) {
        if (array.is_none()) return;
        if (call.one_library) require_library_of_q(call, name, array);
        if constexpr (std::is_same_v<decltype(field(call)), MutableView&>) {
          field(call) = call.arrays.write(name, array);
        } else {
          field(call) = call.arrays.read(name, array);
        }
      });
    });
    detail::option_table([&](const Argument& argument, auto field) {
      add(argument.python, [name = argument.name, field](Call& call, nb::handle value) {
        read(name, value, field(call));
      });
    });
    add("method", read_method);
    add("variant", [](Call& call, nb::handle value) {
      call.transposed_gram = choice<bool>("variant", value, {"none", "transposed-gram"});
    });
    add("threads", [](Call& call, nb::handle value) {
      call.threads = scalar<int>("threads", value, "an integer");
    });
    add("source", [](Call& call, nb::handle array) {
      if (!array.is_none()) require_library_of_q(call, "source", array);
      call.source = call.arrays.read("source", array);
    });
    add("out_dtype", [](Call& call, nb::handle value) { call.out_dtype = value; });
  }

  void set(Call& call, nb::handle keyword, nb::handle value) const {
    PyObject* position = PyDict_GetItem(positions_.ptr(), keyword.ptr());
    if (position == nullptr) {
      nb::raise_type_error("unexpected keyword argument %s", nb::repr(keyword).c_str());
    }
    setters_[PyLong_AsSize_t(position)](call, value);
  }

 private:
  using Setter = std::function<void(Call&, nb::handle)>;

  /// Replaces an earlier setter of the same keyword.
  void add(const char* keyword, Setter setter) {
    if (keyword == nullptr) return;
    positions_[nb::steal(PyUnicode_InternFromString(keyword))] = setters_.size();
    setters_.push_back(std::move(setter));
  }

  nb::dict positions_;
  std::vector<Setter> setters_;
};

/// Never freed, because it holds Python objects and daemon threads use it to the end.
const Keywords* keywords = nullptr;

void read_fields(Call& call, const nb::tuple& fields) {
  static const nb::handle kFields = PyUnicode_InternFromString("_fields");
  static const nb::handle kQ = PyUnicode_InternFromString("q");
  static const nb::handle kV = PyUnicode_InternFromString("v");
  // The tuple keeps these alive.
  call.q = nb::getattr(fields, kQ).ptr();
  call.v = nb::getattr(fields, kV).ptr();
  const auto names = nb::cast<nb::tuple>(fields.attr(kFields));
  std::size_t position = 0;
  for (const nb::handle value : fields) keywords->set(call, names[position++], value);
}

/// The Python names of the tensors that have all of these traits.
nb::tuple tensor_names(unsigned traits) {
  nb::list names;
  detail::tensor_table([&](const Argument& argument, auto, auto) {
    if (argument.python != nullptr && argument.is(traits)) names.append(argument.python);
  });
  return nb::tuple(names);
}

const Binding kKeywords([](nb::module_& module) {
  keywords = new Keywords;
  module.attr("tensors") = tensor_names(0);
  module.attr("differentiable") = tensor_names(detail::kDifferentiable);
  module.attr("per_token") = tensor_names(detail::kPerToken);
  module.attr("raw_gates") = tensor_names(detail::kRawGate);
  module.attr("written") = tensor_names(detail::kWritten);
});

}  // namespace

Call::Call(const nb::tuple& fields) { read_fields(*this, fields); }

Call::Call(const nb::tuple& fields, nb::handle more) : one_library(true) {
  read_fields(*this, fields);
  if (more.is_none()) return;
  for (const auto& [keyword, value] : nb::borrow<nb::dict>(more))
    keywords->set(*this, keyword, value);
}

}  // namespace qdelta::python
