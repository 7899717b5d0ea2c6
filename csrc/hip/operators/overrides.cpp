#include "overrides.h"

#include <ATen/Context.h>
#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <deque>
#include <mutex>

#include "runtime/settings.h"

namespace sdpa_rocm {
namespace {

// Nothing tells when a node dies. One that is older than this many changes runs as if unforced.
constexpr size_t kLoggedChanges = 4096;

thread_local std::optional<Backend> thread_backend;

struct Change {
  uint64_t thread, first_node;
  Overrides overrides;
};

struct Log {
  std::mutex mutex;
  std::deque<Change> newest_first;
};

// Never destroyed: other threads may still call while the process exits.
Log& log() {
  static auto& instance = *new Log;
  return instance;
}

Overrides own_overrides() { return {current_stand_in(), thread_backend}; }

}  // namespace

std::optional<Backend> exchange_forced_backend(std::optional<Backend> backend) {
  return std::exchange(thread_backend, backend);
}

std::optional<Backend> forced_backend() {
  if (thread_backend) return thread_backend;
  const std::string& name = value_of(kBackendSetting);
  if (name.empty()) return std::nullopt;
  return parse_backend(name, "SDPA_ROCM_BACKEND");
}

Pass backward_pass(const c10::IValue& wanted, bool has_residual) {
  const auto [query, key, value, bias, sinks] = wanted.to<std::array<bool, 5>>();
  const auto forced = forced_backend();
  // AITER's forward keeps no residual.
  return {forced,
          has_residual && forced != Backend::Asm,
          /*is_backward=*/true,
          {query, key, value, bias, sinks},
          at::globalContext().deterministicAlgorithms()};
}

void log_overrides() {
  const Change change{at::RecordFunction::currentThreadId(), at::sequence_number::peek(),
                      own_overrides()};
  const std::lock_guard lock(log().mutex);
  auto& changes = log().newest_first;
  const auto last = std::ranges::find(changes, change.thread, &Change::thread);
  if (last != changes.end() && last->first_node == change.first_node) changes.erase(last);
  changes.push_front(change);
  if (changes.size() > kLoggedChanges) changes.pop_back();
}

Overrides overrides_in_force() {
  Overrides overrides = own_overrides();
  const auto node = torch::autograd::get_current_node();
  if (!node) return overrides;
  const std::lock_guard lock(log().mutex);
  const auto change = std::ranges::find_if(log().newest_first, [&](const Change& change) {
    return change.thread == node->thread_id() && change.first_node <= node->sequence_nr();
  });
  if (change == log().newest_first.end()) return overrides;
  if (change->overrides.stand_in.gpu) overrides.stand_in = change->overrides.stand_in;
  // A checkpointed function may force a backend itself.
  if (!overrides.backend) overrides.backend = change->overrides.backend;
  return overrides;
}

}  // namespace sdpa_rocm
