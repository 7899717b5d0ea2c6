// The operators that schemas.cpp defines. Their kernels are boxed, so none spells out a parameter.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "problem/call.h"

namespace sdpa_rocm {

using Key = c10::DispatchKey;
using OperatorNames = std::initializer_list<const char*>;

inline constexpr OperatorNames kPublicOperators{"attention", "attention.out", "varlen_attention",
                                                "paged_attention", "paged_attention.out"};
// These are in `_sdpa_rocm`.
inline constexpr OperatorNames kTrainingOperators{"attention_forward", "varlen_attention_forward"};
inline constexpr OperatorNames kBackwardOperators{"attention_backward",
                                                  "varlen_attention_backward"};
inline constexpr OperatorNames kExplainingOperators{"attention_explain", "varlen_attention_explain",
                                                    "paged_attention_explain"};

template <auto kernel>
void implement(torch::Library& library, OperatorNames operators, std::initializer_list<Key> keys) {
  for (const char* name : operators) {
    for (const Key key : keys) {
      library.impl(name, torch::dispatch(key, torch::CppFunction::makeFromBoxedFunction<kernel>()));
    }
  }
}

}  // namespace sdpa_rocm
