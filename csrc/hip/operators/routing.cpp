#include "routing.h"

#include <ATen/Context.h>
#include <ATen/SequenceNumber.h>
#include <ATen/ops/from_blob.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/function.h>

#include <deque>

#include "launch/plan.h"
#include "overrides.h"
#include "problem/python_class.h"
#include "problem/tensor_checks.h"
#include "registration.h"
#include "report.h"
#include "runtime/shared_cache.h"

namespace sdpa_rocm {
namespace {

constexpr size_t kLoggedSwitches = 4096;
// What a symbolic size counts as. A guard would split a compiled graph in two.
constexpr int64_t kAnyBatch = 2, kAnyHeads = 8, kAnyLength = 1024;

struct Switch {
  uint64_t thread, first_node;
  bool was_on;
};

struct State {
  std::atomic<bool> is_on;
  std::mutex mutex;
  std::deque<Switch> oldest_first;
  Replaceable<std::function<bool(bool)>> trace_hook;
};

// A checkpointed function may itself turn routing on, and does so again within a backward node.
using NodeId = std::pair<uint64_t, uint64_t>;
thread_local std::optional<std::pair<NodeId, bool>> set_in_node;

NodeId id_of(const torch::autograd::Node& node) { return {node.thread_id(), node.sequence_nr()}; }

// Never destroyed: other threads may still call while the process exits.
State& state() {
  static auto& instance = *new State;
  return instance;
}

// Dense and aligned, with no memory behind it. The selector never reads a tensor.
at::Tensor phantom(at::IntArrayRef sizes, const at::Tensor& like, at::ScalarType type) {
  alignas(256) static char nothing;
  return at::for_blob(&nothing, sizes)
      .options(at::device(like.device()).dtype(type))
      .target_device(like.device())
      .make_tensor();
}

// Puts phantoms in the place of a traced call's tensors.
void make_concrete(Call& call) {
  const auto known = [](const c10::SymInt& size, int64_t otherwise) {
    return size.maybe_as_int().value_or(otherwise);
  };
  const auto exact = [](const c10::SymInt& size) { return size.guard_int(__FILE__, __LINE__); };
  const auto like = [](const at::Tensor& tensor, at::IntArrayRef sizes) {
    return phantom(sizes, tensor, tensor.scalar_type()).set_requires_grad(wants_gradient(tensor));
  };
  const bool is_packed = call.op() == &kVarlen;
  const at::Tensor query = call.input(0), key = call.input(1), value = call.input(2);
  const int64_t batch =
      known(is_packed ? call.tensor("cu_seqlens_q").sym_size(0) - 1 : query.sym_size(0), kAnyBatch);
  const int64_t rows = known(query.sym_size(is_packed ? 0 : 2), kAnyLength);
  const int64_t keys = known(key.sym_size(is_packed ? 0 : 2), kAnyLength);
  const bool has_known_heads = query.sym_size(1).maybe_as_int() && key.sym_size(1).maybe_as_int();
  const auto input = [&](const at::Tensor& tensor, int64_t length) {
    const int64_t heads = has_known_heads ? exact(tensor.sym_size(1)) : kAnyHeads;
    const int64_t width = exact(tensor.sym_size(-1));
    return is_packed ? like(tensor, {length, heads, width})
                     : like(tensor, {batch, heads, length, width});
  };
  call.set("query", input(query, rows));
  call.set("key", input(key, keys));
  call.set("value", input(value, keys));
  if (is_packed) {
    for (const Name name : {Name("cu_seqlens_q"), Name("cu_seqlens_k")})
      call.set(name, like(call.tensor(name), {batch + 1}));
    for (const Name name : {Name("max_seqlen_q"), Name("max_seqlen_k")})
      call.set(name, known(call[name].toSymInt(), kAnyLength));
  } else if (const at::Tensor bias = call.tensor("bias"); bias.defined()) {
    int64_t sizes[] = {batch, call.input(0).size(1), rows, keys};
    for (int64_t back = 1; back <= 4; ++back) {
      if (back > bias.dim() || known(bias.sym_size(-back), 2) == 1 ||
          known(bias.sym_stride(-back), 1) == 0)
        sizes[4 - back] = 1;
    }
    call.set("bias", like(bias, sizes));
  }
}

// A reentrant checkpoint first runs with no gradients, and must draw the same mask again with them.
// So a call with dropout is always judged as training.
void prepare_for_dropout(Call& call) {
  call.set("dropout_seed", phantom({1}, call.input(0), at::kLong));
  for (const Name name : {Name("query"), Name("key"), Name("value")})
    call.set(name, call.tensor(name).detach().set_requires_grad(true));
  if (const at::Tensor bias = call.tensor("bias"); bias.defined()) call.set("bias", bias.detach());
}

std::optional<Refusal> why_stock_for_concrete(const Call& call, StockKernel stock) {
  const Problem problem = call.op() == &kVarlen ? validate_packed_shapes(call) : validate(call);
  const bool has_residual = wants_residual(call);
  c10::SmallVector<Pass, 2> passes{{forced_backend(), has_residual}};
  const std::array wanted{wants_gradient(call.input(0)), wants_gradient(call.input(1)),
                          wants_gradient(call.input(2)), wants_gradient(call.tensor("bias")),
                          false};
  if (contains(wanted, true)) passes.push_back(backward_pass(wanted, has_residual));

  c10::SmallVector<Tier, 2> tiers;
  for (const Pass& pass : passes) {
    const Choice choice = choose(problem, pass, kRemembering);
    for (const KernelSpec& spec : choice.kernels) {
      if (auto missing = kRemembering.why_missing(*problem.gpu, spec)) return missing;
    }
    tiers.push_back(choice.tier);
  }
  if (passes[0].forced) return std::nullopt;
  const auto backward = tiers.size() > 1 ? std::optional(tiers[1]) : std::nullopt;
  const char* reason = why_stock_is_faster(problem, stock, tiers[0], backward);
  if (!reason) return std::nullopt;
  const size_t portable = std::ranges::find(tiers, Tier::Portable) - tiers.begin();
  if (!is_recording() || portable == tiers.size() || problem.query.element_size() > 2)
    return reason;
  return c10::str(reason, ": ", why_not_tuned(problem, passes[portable], kRemembering));
}

void note_stock(const at::Tensor&, std::string_view call, at::IntArrayRef sizes,
                std::string_view reason) {
  record_stock(std::string(call), sizes, Refusal(reason));
}

// PyTorch runs jagged tensors on its flash or efficient kernel.
void is_routed(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto adopted = adopt(overrides_in_force());
  const Call call(op.schema(), *stack);
  const at::Tensor &query = call.input(0), &key = call.input(1);
  bool is_ours = (!is_traced(query) || may_trace(false)) && is_routing();
  if (is_ours) {
    auto reason = call.arguments.back().toOptional<Refusal>();
    if (const char* unfit = why_unfit({query, key, call.input(2)})) reason = unfit;
    if (!reason) reason = why_stock(call, StockKernel::Flash);
    if (reason) leave_to_stock(as_one_element(query), as_one_element(key), false, *reason);
    is_ours = !reason;
  }
  torch::jit::drop(*stack, call.arguments.size());
  stack->emplace_back(is_ours);
}

}  // namespace

void set_routing(bool is_on) {
  if (const auto node = torch::autograd::get_current_node()) set_in_node = {id_of(*node), is_on};
  const std::lock_guard lock(state().mutex);
  const bool was_on = state().is_on.exchange(is_on);
  auto& switches = state().oldest_first;
  switches.push_back({at::RecordFunction::currentThreadId(), at::sequence_number::peek(), was_on});
  if (switches.size() > kLoggedSwitches) switches.pop_front();
}

bool is_routing() {
  const auto node = torch::autograd::get_current_node();
  if (!node) return state().is_on;
  if (set_in_node && set_in_node->first == id_of(*node)) return set_in_node->second;
  const std::lock_guard lock(state().mutex);
  for (const Switch& next : state().oldest_first) {
    if (next.thread == node->thread_id() && next.first_node > node->sequence_nr())
      return next.was_on;
  }
  return state().is_on;
}

std::string routing_state() {
  if (!is_routing()) return {};
  const auto adopted = adopt(overrides_in_force());
  const Gpu* emulated = current_stand_in().gpu;
  const auto forced = forced_backend();
  return c10::str("on ", emulated ? emulated->architecture : "", " ",
                  forced ? name_of(*forced) : "");
}

void set_trace_hook(std::function<bool(bool)> hook) { state().trace_hook.set(std::move(hook)); }

bool may_trace(bool stays) { return state().trace_hook.get()(stays); }

bool is_traced(const at::Tensor& tensor) {
  return tensor.defined() && tensor.key_set().has(Key::Python) &&
         (has_python_class(tensor, "FakeTensor") || has_python_class(tensor, "FunctionalTensor"));
}

const char* why_unfit(std::initializer_list<at::Tensor> tensors) {
  constexpr c10::DispatchKeySet kTransforms{Key::Functionalize, Key::Batched, Key::FuncTorchBatched,
                                            Key::FuncTorchGradWrapper, Key::ZeroTensor};
  const at::Tensor& first = *tensors.begin();
  if (first.is_cpu() ? !current_stand_in().gpu : !first.is_cuda())
    return "the tensors are not on a GPU";
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.defined() || is_traced(tensor)) continue;
    if (tensor.is_nested() || tensor.layout() != at::kStrided)
      return "a tensor is sparse, or nested but not jagged";
    if (tensor.key_set().has(Key::Python)) return "a tensor is of a subclass with its own dispatch";
    // A transform further out may be one that takes a second derivative.
    if (tensor.key_set().has_any(kTransforms)) return "a torch.func transform is active";
  }
  if (std::ranges::any_of(tensors, has_tangent)) return "forward AD is in use";
  const at::Context& context = at::globalContext();
  if (!context.userEnabledFlashSDP() && !context.userEnabledMemEfficientSDP() &&
      !context.userEnabledCuDNNSDP())
    return "the program has turned every fused kernel off";
  return nullptr;
}

std::optional<Refusal> why_stock(const Call& given, StockKernel stock) {
  const bool is_symbolic = is_traced(given.input(0));
  torch::jit::Stack stack(given.arguments.begin(), given.arguments.end());
  Call call(given, stack);
  if (is_symbolic) make_concrete(call);
  // Validation takes views, which no tracer or dispatch mode is to see.
  const c10::impl::ExcludeDispatchKeyGuard unseen(
      c10::python_ks |
      c10::DispatchKeySet{Key::Functionalize, Key::PreDispatch, Key::PythonDispatcher});
  try {
    const bool has_dropout = call.get<double>("dropout_p") > 0;
    const c10::AutoGradMode gradients(has_dropout || c10::GradMode::is_enabled());
    if (has_dropout) prepare_for_dropout(call);
    return why_stock_for_concrete(call, stock);
  } catch (const c10::Error& refusal) {
    return refusal.msg();
  }
}

void leave_to_stock(const at::Tensor& query, const at::Tensor& key, bool has_mask,
                    const Refusal& reason) {
  static const auto note =
      c10::Dispatcher::singleton().findSchemaOrThrow("_sdpa_rocm::note_stock", "");
  const bool is_symbolic = is_traced(query);
  if ((is_symbolic && !may_trace(true)) || !is_recording()) return;
  const auto size = [](const at::Tensor& tensor, int64_t back) -> c10::SymInt {
    return tensor.is_nested() ? 0 : back > tensor.dim() ? 1 : tensor.sym_size(-back);
  };
  std::string call = dtype_name(query.scalar_type());
  if (query.is_nested())
    call += " nested";
  else
    call += c10::str(" D=", size(query, 1), " H=", size(query, 3), "/", size(key, 3));
  if (has_mask) call += " bias";
  const std::vector sizes{size(query, 4), size(query, 2), size(key, 2)};
  const Refusal words =
      reason.starts_with("sdpa_rocm: ") ? reason.substr(reason.find(' ') + 1) : reason;
  if (is_symbolic) {
    torch::jit::Stack stack{query.detach(), call, c10::SymIntArrayRef(sizes), words};
    note.callBoxed(stack);
  } else {
    record_stock(call, C10_AS_INTARRAYREF_SLOW(sizes), words);
  }
}

TORCH_LIBRARY_FRAGMENT(_sdpa_rocm, library) {
  implement<is_routed>(library, {"varlen_attention_is_routed"}, {Key::CompositeImplicitAutograd});
  library.impl("note_stock", torch::dispatch(Key::CompositeExplicitAutograd, TORCH_FN(note_stock)));
}

}  // namespace sdpa_rocm
