// `integrations.pytorch.enable()`: which calls of PyTorch's own attention operators come to us.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "problem/call.h"
#include "select/stock.h"

namespace sdpa_rocm {

// Once, before routing is first on. With it off they hand every call straight to PyTorch's kernel.
void override_sdpa();
void override_multi_head_attention();

// For the whole process.
void set_routing(bool is_on);
// A checkpoint's second run goes by the setting of its first.
bool is_routing();
// All the settings that decide a call's route, for compiled code to depend on. Empty when off.
std::string routing_state();

// Hears of each call that is traced, and whether it stays with PyTorch. Returns false if the trace
// must hold nothing of ours.
void set_trace_hook(std::function<bool(bool stays)> hook);
bool may_trace(bool stays);
bool is_traced(const at::Tensor& tensor);

// Null unless the tensors, which may be undefined, are of a kind that our operators cannot stand in
// for.
const char* why_unfit(std::initializer_list<at::Tensor> tensors);

// Nothing if our kernels should run this call of `attention` or `varlen_attention`, which may be
// traced and needs no dropout seed. What the operator would refuse stays too.
std::optional<Refusal> why_stock(const Call& call, StockKernel stock);

// Records that a call on `[..., H, S, D]` tensors stays with PyTorch, now or as its trace runs.
void leave_to_stock(const at::Tensor& query, const at::Tensor& key, bool has_mask,
                    const Refusal& reason);

// Until the result goes out of scope, PyTorch does not warn that a kernel is overridden.
inline c10::WarningUtils::WarningHandlerGuard without_warnings() {
  static struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silent;
  return &silent;
}

}  // namespace sdpa_rocm
