#include "choices.h"

#include <map>
#include <mutex>

namespace sdpa_rocm {
namespace {

// A weak reference keeps the address from being used again.
using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

struct Notes {
  std::mutex mutex;
  std::map<WeakStorage, Choices> by_storage;
  size_t next_sweep = 0;
};

// Never destroyed: other threads may still call while the process exits.
Notes& notes() {
  static auto& instance = *new Notes;
  return instance;
}

}  // namespace

Choices current_choices() { return {current_stand_in(), thread_backend()}; }

void note_choices(const at::Tensor& logsumexp) {
  const Choices choices = current_choices();
  if (!choices.stand_in.gpu && !choices.backend) return;
  auto& [mutex, by_storage, next_sweep] = notes();
  const std::lock_guard lock(mutex);
  if (by_storage.size() >= next_sweep) {
    std::erase_if(by_storage, [](const auto& note) { return note.first.expired(); });
    next_sweep = 2 * by_storage.size() + 16;
  }
  by_storage.emplace(logsumexp.storage().getWeakStorageImpl(), choices);
}

Choices choices_for_backward(const at::Tensor& logsumexp) {
  const Choices own = current_choices();
  if (!logsumexp.has_storage()) return own;
  const std::lock_guard lock(notes().mutex);
  const auto note = notes().by_storage.find(logsumexp.storage().getWeakStorageImpl());
  if (note == notes().by_storage.end()) return own;
  return {note->second.stand_in, own.backend ? own.backend : note->second.backend};
}

}  // namespace sdpa_rocm
