#include "choices.h"

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <deque>
#include <mutex>

namespace sdpa_rocm {
namespace {

// Nothing tells when a node dies. One that is older than this many changes runs as if unforced.
constexpr size_t kLoggedChanges = 4096;

struct Change {
  uint64_t thread, first_node;
  Choices choices;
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

Choices own_choices() { return {current_stand_in(), thread_backend()}; }

}  // namespace

void log_choices() {
  const Change change{at::RecordFunction::currentThreadId(), at::sequence_number::peek(),
                      own_choices()};
  const std::lock_guard lock(log().mutex);
  auto& changes = log().newest_first;
  const auto last = std::ranges::find(changes, change.thread, &Change::thread);
  if (last != changes.end() && last->first_node == change.first_node) changes.erase(last);
  changes.push_front(change);
  if (changes.size() > kLoggedChanges) changes.pop_back();
}

Choices choices_in_force() {
  Choices choices = own_choices();
  const auto node = torch::autograd::get_current_node();
  if (!node) return choices;
  const std::lock_guard lock(log().mutex);
  const auto change = std::ranges::find_if(log().newest_first, [&](const Change& change) {
    return change.thread == node->thread_id() && change.first_node <= node->sequence_nr();
  });
  if (change == log().newest_first.end()) return choices;
  if (change->choices.stand_in.gpu) choices.stand_in = change->choices.stand_in;
  // A checkpointed function may force a backend itself.
  if (!choices.backend) choices.backend = change->choices.backend;
  return choices;
}

}  // namespace sdpa_rocm
