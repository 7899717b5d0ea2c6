// A call as it lies on the dispatcher's stack, of a public operator or of one derived from it.
#pragma once

#include <ATen/core/function_schema.h>

#include <algorithm>
#include <span>

#include "problem.h"

namespace sdpa_rocm {

// A parameter's place in each operator, or -1. A name that none has does not compile.
struct Name {
  consteval Name(const char* text) : text(text) {
    for (size_t op = 0; op < kOperators.size(); ++op) {
      std::string_view rest = kOperators[op]->parameters;
      for (int place = 0; !rest.empty(); ++place) {
        rest.remove_prefix(rest.find(' ') + 1);
        if (rest.substr(0, rest.find_first_of("=,")) == text) places[op] = place;
        rest.remove_prefix(std::min(rest.find(','), rest.size() - 2) + 2);
      }
    }
    if (std::ranges::max(places) < 0) throw "no operator has this parameter";
  }

  const char* text;
  std::array<int, kOperators.size()> places{-1, -1, -1};
};

using Parameters = std::span<const c10::Argument>;

// Throws unless each tensor's elements are in memory. This comes before any view or copy of one.
void check_memory(Parameters parameters, std::span<const c10::IValue> arguments);
// Throws if an argument wants a gradient. `name` is the operator's, for the message.
void check_no_gradients(std::string_view name, Parameters parameters,
                        std::span<const c10::IValue> arguments);

class Call {
 public:
  Call(const c10::FunctionSchema& schema, std::vector<c10::IValue>& stack);
  // The same call, on a copy of its arguments.
  Call(const Call& other, std::vector<c10::IValue>& copy)
      : parameters(other.parameters),
        arguments(copy),
        op_(other.op_),
        own_(copy.data() + (other.own_ - other.arguments.data())) {}

  const Operator* op() const { return kOperators[op_]; }
  const at::Tensor& input(int index) const { return as_tensor(own_[index]); }  // Q, K or V
  // These give None, or an undefined tensor, for a parameter that this operator lacks.
  const c10::IValue& operator[](Name name) const {
    return name.places[op_] < 0 ? kNone : own_[name.places[op_]];
  }
  const at::Tensor& tensor(Name name) const { return as_tensor((*this)[name]); }
  template <typename T>
  std::optional<T> get(Name name) const {
    return (*this)[name].toOptional<T>();
  }
  void set(Name name, c10::IValue value) { own_[name.places[op_]] = std::move(value); }

  void check_memory() const { sdpa_rocm::check_memory(parameters, arguments); }
  void check_no_gradients(std::string_view name) const {
    sdpa_rocm::check_no_gradients(name, parameters, arguments);
  }

  static const at::Tensor& as_tensor(const c10::IValue& value) {
    return value.isTensor() ? value.toTensor() : kUndefined;
  }

  // The whole schema's: backward has five before the public operator's, and others have more after.
  const Parameters parameters;
  const std::span<c10::IValue> arguments;

 private:
  static inline const c10::IValue kNone;
  static inline const at::Tensor kUndefined;

  size_t op_ = 0;
  c10::IValue* own_;
};

Features features_of(const Call& call);

// Throws, naming the argument, unless the call is one that the contract allows.
Problem validate(const Call& call);

// Its parts. The last is for Q, K and V whose ranks and shapes are already checked.
Problem validate_packed(const Call& call);
// Reads no offset and launches nothing, so the problem can be asked about but not run.
Problem validate_packed_shapes(const Call& call);
Problem validate_paged(const Call& call);
using Inputs = std::array<std::reference_wrapper<const at::Tensor>, 3>;
Problem validate_padded(const Call& call, const Inputs& inputs);
Problem validate_with_keys(const Call& call, const Inputs& inputs, int64_t keys);

// Throws unless offsets that the host may read rise, within `tokens`, by at most `longest`.
void check_offsets(const std::string& suffix, const at::Tensor& offsets, int64_t longest,
                   int64_t tokens, const Problem& problem);
// As `Seqlens::offsets`. Whatever the caller's hold, it divides all the tokens among the runs.
at::Tensor partition(const at::Tensor& offsets, int64_t tokens, c10::Device device);

// Between [tokens, H, D] and [1, H, tokens, D].
inline at::Tensor as_one_element(const at::Tensor& packed) {
  return packed.transpose(0, 1).unsqueeze(0);
}
inline at::Tensor as_tokens(const at::Tensor& element) {
  return element.squeeze(0).transpose(0, 1);
}

}  // namespace sdpa_rocm
